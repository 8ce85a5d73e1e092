// Nodes that run graphs of their own: If, Loop and Scan.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge {

// Builds in a graph of its own, so it may use no value but those it is given. It may use any symbol
// of the outer graph.
using RegionBody = std::function<Values(Builder&, const Values& inputs)>;

std::vector<Type> types_of(const Values& values);
std::shared_ptr<Region> build_region(const Target& target, const std::vector<Type>& inputs,
                                     const RegionBody& body);

// Adds the node, with one more operand for each outer symbol that its regions need.
Values add_with_regions(Builder& b, OpName op, Values operands, const std::vector<Type>& results,
                        std::vector<std::shared_ptr<Region>> regions, Attributes attributes = {});

// ONNX's If. `condition` has one element. The sides give the dtypes and ranks of `results`. Where
// their sizes differ, the result has a symbol that the caller binds.
Values branch(Builder& b, Value condition, const Values& operands, const std::vector<Type>& results,
              const RegionBody& if_true, const RegionBody& if_false);

}  // namespace ortbridge
