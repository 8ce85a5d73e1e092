// Softmax and its relatives, on one contiguous row of float32.
#pragma once

#include <cstdint>

namespace ortbridge::kernels {

// log(sum(exp(x))) in two parts. Their sum would lose the second when the first is large.
struct LogSumExp {
  float largest, rest;
};

// With `safe`, a row of nothing but -inf gives zeros, not NaN.
void softmax_row(const float* x, int64_t length, bool safe, float* y);
void log_softmax_row(const float* x, int64_t length, float* y);
void softmax_gradient_row(const float* dy, const float* y, int64_t length, float* dx);
void log_softmax_gradient_row(const float* dy, const float* y, int64_t length, float* dx);

// T is float or hwy::bfloat16_t.
template <class T>
LogSumExp log_sum_exp_row(const T* x, int64_t length);
// y = factor * softmax(x).
template <class T>
void scaled_softmax_row(const T* x, int64_t length, LogSumExp total, float factor, T* y);

}  // namespace ortbridge::kernels
