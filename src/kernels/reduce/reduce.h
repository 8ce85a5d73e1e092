// The SIMD reductions of float32.
#pragma once

#include <cstdint>

namespace ortbridge::kernels {

// `width` lines of `length` elements. Each line is reduced to one number.
struct Patch {
  const void* data;
  int64_t width, line_stride;
  int64_t length, step;
  // Only Fold::sum takes bfloat16 in the place of float32.
  bool is_bfloat16 = false;
};

// `sum` and `squares` add up the distances from a line's centre. `max` and `min` pass NaN on.
enum class Fold { sum, squares, max, min };

// Either the step or the line stride must be 1. `centres` may be null, for zeros.
void fold_patch(Fold fold, const Patch& patch, const float* centres, float* results);

inline void sum_columns(const Patch& patch, float* results) {
  fold_patch(Fold::sum, patch, nullptr, results);
}

}  // namespace ortbridge::kernels
