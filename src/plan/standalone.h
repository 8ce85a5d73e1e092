// A graph that runs without our runtime: it gets only tensors, and its outputs are used as they
// are.
#pragma once

#include "ir/graph.h"
#include "plan/settings.h"

namespace ortbridge::plan {

// An input that is an integer, as an int64 of rank 0, and what it is in terms of symbols.
struct IntegerInput {
  Size size;
  Value value;
};

// Like `finish`, but reads the symbols from the shapes of the inputs and from `integers`, and makes
// each output a node's own result, of its very shape, with the name in `names`.
std::vector<Node*> finish_standalone(Graph& graph, const std::vector<std::string>& names,
                                     const std::vector<IntegerInput>& integers = {},
                                     const Settings& settings = {});

// The length of an axis as the graph finds it when it runs: an int64 vector of one element.
Value measured_size(Value x, int axis);

}  // namespace ortbridge::plan
