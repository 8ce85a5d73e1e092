#include <gtest/gtest.h>

#include <complex>
#include <numbers>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

const AttributeMap kInverse{{"inverse", int64_t{1}}};

// By the definition. `imaginary` may be null.
std::complex<double> bin_of(const Array& real, const Array* imaginary, int64_t row, int64_t bin,
                            int sign) {
  const int64_t n = real.shape[1];
  std::complex<double> total;
  for (int64_t i = 0; i < n; ++i) {
    const double angle =
        sign * 2 * std::numbers::pi * static_cast<double>(i * bin % n) / static_cast<double>(n);
    const std::complex<double> x(real.at({row, i}), imaginary ? imaginary->at({row, i}) : 0);
    total += x * std::polar(1.0, angle);
  }
  return total;
}

void expect_bins(const std::vector<Array>& found, const Array& real, const Array* imaginary,
                 int sign) {
  const double tolerance = 3e-6 * std::sqrt(real.shape[1]);
  for (int64_t row = 0; row < real.shape[0]; ++row) {
    for (int64_t bin = 0; bin < found[0].shape[1]; ++bin) {
      const std::complex<double> got(found[0].at({row, bin}), found[1].at({row, bin}));
      ASSERT_LT(std::abs(got - bin_of(real, imaginary, row, bin, sign)), tolerance) << bin;
    }
  }
}

void check_each_kind_of_length() {
  for (const int64_t n : {1, 2, 3, 4, 6, 7, 16, 30, 47, 53, 106, 212, 400}) {
    for (const int64_t rows : {1, 5, 9, 19}) {
      SCOPED_TRACE(std::to_string(rows) + " rows of " + std::to_string(n));
      const Array real = Array::random({rows, n}, 1);
      const Array imaginary = Array::random({n, rows}, 2).permuted({1, 0});
      expect_bins(run_kernel("Fft", {}, {real, imaginary}, 2), real, &imaginary, -1);
      expect_bins(run_kernel("Fft", kInverse, {real, imaginary}, 2), real, &imaginary, 1);

      const std::vector<Array> half = run_kernel("Fft", {}, {real}, 2);
      ASSERT_EQ(half[0].shape, (Dims{rows, n / 2 + 1}));
      expect_bins(half, real, nullptr, -1);
      // A real signal has no such part, so it is not read.
      half[1].at({0, 0}) = 9;
      const Array length = Array::of<int64_t>(DType::int64, {1}, {n});
      const Array back = run_kernel("Fft", kInverse, {half[0], half[1], length})[0];
      for (int64_t i = 0; i < rows * n; ++i) {
        ASSERT_NEAR(back.as<float>()[i] / static_cast<float>(n), real.as<float>()[i], 3e-6);
      }
    }
  }
}

TEST(Fft, FollowsTheDefinition) { on_every_target(check_each_kind_of_length); }

TEST(Fft, RefusesTooFewBins) {
  const Array bins = Array::random({2, 3}, 1), length = Array::of<int64_t>(DType::int64, {1}, {6});
  EXPECT_THROW(run_kernel("Fft", kInverse, {bins, bins, length}), std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
