#pragma once

#include <memory>

#include "ir/graph.h"

namespace ortbridge::plan {

// Moves what is the same in every call to a graph of its own, whose inputs have the names of the
// frozen inputs that they stand for. Its outputs, in order, become new inputs at the end of
// `graph`'s. Null if there is nothing to move.
std::unique_ptr<Graph> split_prologue(Graph& graph);

}  // namespace ortbridge::plan
