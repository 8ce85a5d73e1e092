#pragma once

#include "ir/graph.h"

namespace ortbridge::conv {

// The operands of "ortbridge.Conv". It has all of them, though some may be absent.
enum Operand { kInput, kWeight, kBias, kResidual, kSizes };

// Whether nothing has been fused behind the bias yet.
inline bool is_linear(const Node& node) {
  return !node.input(kResidual) && !node.has("low") && !node.has("high");
}

}  // namespace ortbridge::conv
