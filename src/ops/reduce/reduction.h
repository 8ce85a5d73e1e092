// Reductions and scans for other lowerings to build on.
//
// Axes may be negative, and an empty list reduces nothing. With `keep`, reduced axes stay with size
// 1. 16-bit floats are widened and stay so.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

Integers all_axes(Value x);
// The number of elements that go into each result.
Size reduced_count(Value x, const Integers& axes);

// Integers and bool give int64.
Value sum(Builder& b, Value x, const Integers& axes, bool keep = false);
Value prod(Builder& b, Value x, const Integers& axes, bool keep = false);
Value mean(Builder& b, Value x, const Integers& axes, bool keep = false);
Value sum_of_squares(Builder& b, Value x, const Integers& axes, bool keep = false);
Value vector_norm(Builder& b, Value x, double order, const Integers& axes, bool keep = false);
// These pass NaN on.
Value amax(Builder& b, Value x, const Integers& axes, bool keep = false);
Value amin(Builder& b, Value x, const Integers& axes, bool keep = false);
Value any(Builder& b, Value x, const Integers& axes, bool keep = false);
Value all(Builder& b, Value x, const Integers& axes, bool keep = false);

struct Moments {
  Value variance, mean;
};
Moments moments(Builder& b, Value x, const Integers& axes, bool keep, double correction = 0);

// The first of the largest or smallest elements along an axis. NaN beats every number.
struct Extreme {
  Value value, index;
};
Extreme extreme(Builder& b, Value x, int axis, bool largest, bool keep = false);

// Integers and bool give int64.
Value cumsum(Builder& b, Value x, int axis);
Value cumprod(Builder& b, Value x, int axis);

}  // namespace ortbridge
