// Random numbers as a function of a seed, which is an int64 of rank 0, and of each element's
// row-major position. schema/random.h is the generator.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

// float32 multiples of 2^-24 in [0, 1).
Value uniform(Builder& b, Value seed, const Shape& shape);
// float32: 1 / (1 - p) where that number is at least p, or else 0.
Value dropout_factors(Builder& b, Value seed, const Shape& shape, double p);

}  // namespace ortbridge
