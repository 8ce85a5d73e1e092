#include <gtest/gtest.h>

#include <cmath>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

// The largest entry of |a @ inverse - I|, for matrix m of a batch.
template <class T>
double residual(const Array& a, const Array& inverse, int64_t m) {
  const int64_t n = a.shape[-1];
  double worst = 0;
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < n; ++j) {
      double sum = i == j ? -1 : 0;
      for (int64_t k = 0; k < n; ++k) sum += double{a.at<T>({m, i, k})} * inverse.at<T>({m, k, j});
      if (!(std::abs(sum) <= worst)) worst = std::abs(sum);
    }
  }
  return worst;
}

// Well conditioned, with its large entries off the diagonal, so that rows must be exchanged.
Array needing_pivots(int64_t n) {
  Array a = Array::random({2, n, n}, n);
  for (int64_t m = 0; m < 2; ++m) {
    for (int64_t i = 0; i < n; ++i) {
      a.at({m, i, i}) = 0;
      a.at({m, i, (i + 5) % n}) += static_cast<float>(n + 4);
    }
  }
  return a;
}

TEST(Inverse, GivesTheIdentityAtEveryBlockEdge) {
  on_every_target([] {
    for (const int64_t n : {1, 2, 9, 32, 33, 70}) {
      const Array a = needing_pivots(n).permuted({0, 2, 1});
      const auto results = run_kernel("Inverse", {}, {a}, 2);
      EXPECT_LT(residual<float>(a, results[0], 1), 2e-6) << n;
      EXPECT_EQ(results[1].at<int32_t>({1}), 0);
    }
  });
}

TEST(Inverse, KeepsFloat64Precision) {
  const Array narrow = needing_pivots(41);
  const std::vector<double> values(narrow.as<float>(), narrow.as<float>() + narrow.numel());
  const Array a = Array::of(DType::float64, narrow.shape, values);
  EXPECT_LT(residual<double>(a, run_kernel("Inverse", {}, {a}, 2)[0], 1), 1e-14);
}

TEST(Inverse, NamesTheFirstZeroPivot) {
  const Array a = Array::of<float>(DType::float32, {2, 2, 2}, {1, 2, 2, 4, 0, 0, 0, 0});
  const Array status = run_kernel("Inverse", {}, {a}, 2)[1];
  EXPECT_EQ(status.at<int32_t>({0}), 2);
  EXPECT_EQ(status.at<int32_t>({1}), 1);
}

TEST(Inverse, RefusesWhatIsNotSquare) {
  EXPECT_THROW(run_kernel("Inverse", {}, {Array::random({2, 3}, 0)}, 2), std::invalid_argument);
  EXPECT_THROW(run_kernel("Inverse", {}, {Array::random({3}, 0)}, 2), std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
