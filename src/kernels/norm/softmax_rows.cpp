// The SIMD code of softmax, cross-entropy and their gradients.
#include <cmath>

#include "kernels/core/simd.h"
#include "kernels/norm/softmax.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/norm/softmax_rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/math-inl.h"
#include "kernels/core/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

using namespace sweep;

void softmax(const float* x, int64_t length, bool safe, float* y) {
  const float top = largest(x, length);
  if (safe && !(top > -kInfinity) &&
      std::all_of(x, x + length, [](float v) { return v == -kInfinity; })) {
    std::fill_n(y, length, 0.0f);
    return;
  }
  const float total = sum(
      length, ORTBRIDGE_LANES(at) {
        const Vector power = math::exp_bounded(Tag(), hn::Sub(at.load(x), splat(top)));
        at.store(power, y);
        return power;
      });
  const Vector scale = splat(1 / total);
  each(length, ORTBRIDGE_LANES(at) { at.store(hn::Mul(at.load(y), scale), y); });
}

template <class T>
LogSumExp log_sum_exp(const T* x, int64_t length) {
  const float top = largest(x, length);
  const double total = sum(
      length,
      ORTBRIDGE_LANES(at) { return math::exp_bounded(Tag(), hn::Sub(at.load(x), splat(top))); });
  return {top, std::log(static_cast<float>(total))};
}

void log_softmax(const float* x, int64_t length, float* y) {
  const LogSumExp total = log_sum_exp(x, length);
  const Vector top = splat(total.largest), rest = splat(total.rest);
  each(length, ORTBRIDGE_LANES(at) { at.store(hn::Sub(hn::Sub(at.load(x), top), rest), y); });
}

void softmax_gradient(const float* dy, const float* y, int64_t length, float* dx) {
  const Vector level =
      splat(sum(length, ORTBRIDGE_LANES(at) { return hn::Mul(at.load(dy), at.load(y)); }));
  each(
      length,
      ORTBRIDGE_LANES(at) { at.store(hn::Mul(hn::Sub(at.load(dy), level), at.load(y)), dx); });
}

void log_softmax_gradient(const float* dy, const float* y, int64_t length, float* dx) {
  const Vector total = splat(sum(length, ORTBRIDGE_LANES(at) { return at.load(dy); }));
  each(
      length, ORTBRIDGE_LANES(at) {
        at.store(hn::NegMulAdd(math::exp(Tag(), at.load(y)), total, at.load(dy)), dx);
      });
}

template <class T>
void scaled_softmax(const T* x, int64_t length, LogSumExp total, float factor, T* y) {
  const Vector top = splat(total.largest), scale = splat(factor * std::exp(-total.rest));
  each(
      length, ORTBRIDGE_LANES(at) {
        at.store(hn::Mul(math::exp_bounded(Tag(), hn::Sub(at.load(x), top)), scale), y);
      });
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void softmax_row(const float* x, int64_t length, bool safe, float* y) {
  ORTBRIDGE_DISPATCH(softmax)(x, length, safe, y);
}

template <class T>
LogSumExp log_sum_exp_row(const T* x, int64_t length) {
  return ORTBRIDGE_DISPATCH(log_sum_exp<T>)(x, length);
}

void log_softmax_row(const float* x, int64_t length, float* y) {
  ORTBRIDGE_DISPATCH(log_softmax)(x, length, y);
}

void softmax_gradient_row(const float* dy, const float* y, int64_t length, float* dx) {
  ORTBRIDGE_DISPATCH(softmax_gradient)(dy, y, length, dx);
}

void log_softmax_gradient_row(const float* dy, const float* y, int64_t length, float* dx) {
  ORTBRIDGE_DISPATCH(log_softmax_gradient)(dy, y, length, dx);
}

template <class T>
void scaled_softmax_row(const T* x, int64_t length, LogSumExp total, float factor, T* y) {
  ORTBRIDGE_DISPATCH(scaled_softmax<T>)(x, length, total, factor, y);
}

template LogSumExp log_sum_exp_row(const float*, int64_t);
template LogSumExp log_sum_exp_row(const hwy::bfloat16_t*, int64_t);
template void scaled_softmax_row(const float*, int64_t, LogSumExp, float, float*);
template void scaled_softmax_row(const hwy::bfloat16_t*, int64_t, LogSumExp, float,
                                 hwy::bfloat16_t*);

}  // namespace ortbridge::kernels
#endif
