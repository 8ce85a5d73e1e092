#pragma once

#include "ir/graph.h"
#include "schema/convolution_operands.h"

namespace ortbridge::conv {

// Whether nothing has been fused behind the bias yet.
inline bool is_linear(const Node& node) {
  return !node.input(kResidual) && !node.input(kGate) && !node.has("low") && !node.has("high");
}

// Whether it is a float32 matrix product of each pixel's channels.
inline bool is_one_by_one(const Node& node) {
  const Value weight = node.input(kWeight);
  const Integers& strides = node.integers("strides");
  return weight.dtype() == DType::float32 && node.integer("group") == 1 &&
         node.integer("transposed", 0) == 0 && strides == Integers(strides.size(), 1) &&
         node.integers("pads") == Integers(2 * strides.size(), 0) &&
         product(Shape(weight.shape().begin() + 2, weight.shape().begin() + 2 + strides.size())) ==
             1;
}

}  // namespace ortbridge::conv
