// An FftPlan in which Eigen does the work.
//
// A file that defines ORTBRIDGE_FFT_TARGET gets it, and Eigen's FFT, with those instructions. Both
// are templates of the number alone, so such a file shares none of that code with another.
#pragma once

#include <hwy/base.h>

#include <Eigen/Core>
#include <bit>
#include <complex>
#include <cstdint>
#include <map>
#include <numbers>
#include <vector>

#include "kernels/signal/fft_plan.h"
#include "kernels/signal/lanes.h"

#ifdef ORTBRIDGE_FFT_TARGET
HWY_PUSH_ATTRIBUTES(ORTBRIDGE_FFT_TARGET)
#endif
#include <unsupported/Eigen/FFT>

namespace ortbridge::kernels {

template <class Number>
class EigenPlan : public FftPlan {
 public:
  using Complex = std::complex<Number>;

  explicit EigenPlan(const Key& wanted)
      : length_(wanted.length), signal_(length_, 0), values_(length_), bins_(length_) {
    key = wanted;
    signal = signal_.data(), values = values_.data(), bins = bins_.data();
    fft_.SetFlag(Eigen::FFT<Number>::Unscaled);
    fft_.SetFlag(Eigen::FFT<Number>::HalfSpectrum);
    if (!has_small_factors(length_)) prepare_convolution();
  }

  void forward() override {
    if (chirp_.empty()) return fft_.fwd(bins_.data(), values_.data(), length_);
    // Bluestein's algorithm: a convolution with a chirp, at a length that is a power of two.
    const auto padded = static_cast<int>(filter_.size());
    for (int i = 0; i < padded; ++i) first_[i] = i < length_ ? values_[i] * chirp_[i] : Complex(0);
    fft_.fwd(second_.data(), first_.data(), padded);
    for (int i = 0; i < padded; ++i) second_[i] *= filter_[i];
    fft_.inv(first_.data(), second_.data(), padded);
    for (int i = 0; i < length_; ++i) bins_[i] = first_[i] * chirp_[i];
  }

  void forward_from_real() override {
    if (chirp_.empty()) return fft_.fwd(bins_.data(), signal_.data(), length_);
    for (int i = 0; i < length_; ++i) values_[i] = Complex(signal_[i]);
    forward();
  }

  void inverse_to_real() override {
    values_[0].imag(0);
    if (length_ % 2 == 0) values_[length_ / 2].imag(0);
    if (chirp_.empty()) return fft_.inv(signal_.data(), values_.data(), length_);
    for (int i = 1; 2 * i < length_; ++i) {
      values_[length_ - i] = values_[i];
      values_[i] = std::conj(values_[i]);
    }
    forward();
    for (int i = 0; i < length_; ++i) signal_[i] = bins_[i].real();
  }

 private:
  // Eigen's time grows with the square of each prime factor, and it does not take a length of 1.
  static bool has_small_factors(int length) {
    constexpr int kLargest = 47;
    if (length == 1) return false;
    for (int factor = 2; factor <= kLargest; ++factor) {
      while (length % factor == 0) length /= factor;
    }
    return length == 1;
  }

  void prepare_convolution() {
    const int64_t n = length_;
    const auto padded = static_cast<int>(std::bit_ceil<uint64_t>(2 * n));
    first_.assign(padded, Complex(0));
    second_ = filter_ = first_;
    for (int64_t i = 0; i < n; ++i) {
      const double angle =
          std::numbers::pi * static_cast<double>(i * i % (2 * n)) / static_cast<double>(n);
      chirp_.emplace_back(Number(std::cos(angle)), Number(-std::sin(angle)));
      first_[i] = first_[(padded - i) % padded] = std::conj(chirp_[i]) * Number(1.0 / padded);
    }
    fft_.fwd(filter_.data(), first_.data(), padded);
  }

  int length_;
  Eigen::FFT<Number> fft_;
  std::vector<Number> signal_;
  std::vector<Complex> values_, bins_, chirp_, filter_, first_, second_;
};

}  // namespace ortbridge::kernels

#ifdef ORTBRIDGE_FFT_TARGET
HWY_POP_ATTRIBUTES
#endif

namespace ortbridge::kernels {

template <int kBytes>
std::unique_ptr<FftPlan> plan_with_lanes(const FftPlan::Key& key) {
  if (key.dtype == DType::float32) return std::make_unique<EigenPlan<Lanes<float, kBytes>>>(key);
  return std::make_unique<EigenPlan<Lanes<double, kBytes>>>(key);
}

}  // namespace ortbridge::kernels
