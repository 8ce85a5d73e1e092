// Fourier transforms of one length, not normalized. Eigen does the work.
#pragma once

#include <bit>
#include <complex>
#include <cstdint>
#include <numbers>
#include <unsupported/Eigen/FFT>
#include <vector>

namespace ortbridge::kernels {

// Holds buffers, so it serves one thread at a time.
template <class Number>
class FftPlan {
 public:
  using Complex = std::complex<Number>;

  explicit FftPlan(int length) : signal(length), values(length), bins(length) {
    fft_.SetFlag(Eigen::FFT<Number>::Unscaled);
    fft_.SetFlag(Eigen::FFT<Number>::HalfSpectrum);
    if (!has_small_factors(length)) prepare_convolution();
  }

  int length() const { return static_cast<int>(signal.size()); }

  // From `values` to `bins`.
  void forward() {
    if (chirp_.empty()) return fft_.fwd(bins.data(), values.data(), length());
    // Bluestein's algorithm: a convolution with a chirp, at a length that is a power of two.
    const auto padded = static_cast<int>(filter_.size());
    for (int i = 0; i < padded; ++i) first_[i] = i < length() ? values[i] * chirp_[i] : Complex(0);
    fft_.fwd(second_.data(), first_.data(), padded);
    for (int i = 0; i < padded; ++i) second_[i] *= filter_[i];
    fft_.inv(first_.data(), second_.data(), padded);
    for (int i = 0; i < length(); ++i) bins[i] = first_[i] * chirp_[i];
  }

  // From `signal` to the lower half of `bins`.
  void forward_from_real() {
    if (chirp_.empty()) return fft_.fwd(bins.data(), signal.data(), length());
    for (int i = 0; i < length(); ++i) values[i] = Complex(signal[i]);
    forward();
  }

  // From the lower half of `values` to `signal`.
  void inverse_to_real() {
    values[0].imag(0);
    if (length() % 2 == 0) values[length() / 2].imag(0);
    if (chirp_.empty()) return fft_.inv(signal.data(), values.data(), length());
    for (int i = 1; 2 * i < length(); ++i) {
      values[length() - i] = values[i];
      values[i] = std::conj(values[i]);
    }
    forward();
    for (int i = 0; i < length(); ++i) signal[i] = bins[i].real();
  }

  std::vector<Number> signal;
  std::vector<Complex> values, bins;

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
    const int64_t n = length();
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

  Eigen::FFT<Number> fft_;
  std::vector<Complex> chirp_, filter_, first_, second_;
};

}  // namespace ortbridge::kernels
