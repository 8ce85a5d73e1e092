#pragma once

namespace ortbridge::conv {

// The operands of "ortbridge.Conv". A node has all before the gate, though some may be absent.
enum Operand {
  kInput,
  kWeight,
  kBias,
  kResidual,
  kSizes,
  kGate,
  kExpansionWeight,
  kExpansionBias,
  kProjectionWeight,
  kProjectionBias,
  kInputScale,
  kEpilogueInputs
};

}  // namespace ortbridge::conv
