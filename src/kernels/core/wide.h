// Kernels that take every dtype but are not hot compute in double or int64_t, which hold any
// element exactly. That needs two copies of their code, not ten.
#pragma once

#include "kernels/core/tensor.h"

namespace ortbridge::kernels {

// Reads `count` elements, `step` apart, from `offset` on. Floats go to double, others to int64_t.
template <class Wide>
void widen(const Tensor& from, int64_t offset, int64_t step, int64_t count, Wide* to);

// The reverse. Floats are rounded and integers wrap. There is no narrowing to 16-bit floats.
template <class Wide>
void narrow(const Wide* from, int64_t count, const Tensor& to, int64_t offset, int64_t step = 1);

// Calls visit(double{}) or visit(int64_t{}).
template <class Visit>
void with_wide_type(DType dtype, const Visit& visit) {
  if (is_float(dtype)) {
    visit(double{});
  } else {
    visit(int64_t{});
  }
}

// Integer arithmetic wraps, as it does in PyTorch.
template <class T>
T wrapping_add(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
  } else {
    return a + b;
  }
}

template <class T>
T wrapping_mul(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  } else {
    return a * b;
  }
}

template <class T>
bool is_nan(T x) {
  if constexpr (std::is_integral_v<T>) {
    return false;
  } else {
    return __builtin_isnan(x);
  }
}

}  // namespace ortbridge::kernels
