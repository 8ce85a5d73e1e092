#pragma once

#include "ir/graph.h"

namespace ortbridge::conv {

// The operands of "ortbridge.Conv". It has all before the gate, though some may be absent.
enum Operand {
  kInput,
  kWeight,
  kBias,
  kResidual,
  kSizes,
  kGate,
  kWideningWeight,
  kWideningBias,
  kEpilogueInputs
};

// Whether nothing has been fused behind the bias yet.
inline bool is_linear(const Node& node) {
  return !node.input(kResidual) && !node.input(kGate) && !node.has("low") && !node.has("high");
}

}  // namespace ortbridge::conv
