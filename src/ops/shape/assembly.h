// Rearrangements for other lowerings to build on.
#pragma once

#include "ops/shape/slicing.h"

namespace ortbridge {

// x with the order of its elements reversed along each of the axes.
Value flip(Builder& b, Value x, const Integers& axes);
// `base` with `part` in the place of a slice.
Value put_slice(Builder& b, Value base, Value part, int axis, const Range& range);

}  // namespace ortbridge
