// The functions that ONNX lacks, or that ONNX Runtime lacks for float64, from simpler primitives.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

// `y` is null for a function of one operand. Each formula keeps the full precision of the dtype.
Value by_formula(Builder& b, Primitive primitive, Value x, Value y);

}  // namespace ortbridge
