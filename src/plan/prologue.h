#pragma once

#include <functional>
#include <memory>

#include "ir/graph.h"

namespace ortbridge::plan {

// Moves what is the same in every call to a graph of its own, whose inputs have the names of the
// frozen inputs that they stand for. Its outputs, in order, become new inputs at the end of
// `graph`'s. Null if there is nothing to move.
// `may_move`, if given, is asked of each node that could be moved, after those that it reads.
std::unique_ptr<Graph> split_prologue(Graph& graph,
                                      const std::function<bool(const Node&)>& may_move = {});

}  // namespace ortbridge::plan
