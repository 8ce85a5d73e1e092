// Values worked out by hand for the kernels of rarer operators.
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

Array reals(const Dims& shape, const std::vector<double>& values) {
  return Array::of(DType::float64, shape, values);
}

Array integers(const Dims& shape, const std::vector<int64_t>& values) {
  return Array::of(DType::int64, shape, values);
}

double special(const std::string& function, double x, double y = 0) {
  const Inputs inputs{reals({1}, {x}), reals({1}, {y})};
  return run_kernel("Special", {{"function", function}}, inputs)[0].at<double>({0});
}

TEST(Special, KnownValues) {
  using namespace std::numbers;
  EXPECT_NEAR(special("digamma", 1), -egamma, 1e-15);
  EXPECT_NEAR(special("zeta", 2, 1), pi * pi / 6, 1e-15);
  EXPECT_NEAR(special("igammac", 1, 3), std::exp(-3), 1e-15);
  EXPECT_NEAR(special("erfinv", std::erf(0.7)), 0.7, 1e-15);
  EXPECT_NEAR(special("chebyshev_t", std::cos(0.3), 40), std::cos(12), 1e-13);
  const double wronskian =
      special("i0", 3) * special("k1", 3) + special("i1", 3) * special("k0", 3);
  EXPECT_NEAR(wronskian, 1.0 / 3, 1e-14);
  EXPECT_THROW(special("unknown", 1), std::invalid_argument);
}

TEST(SearchSorted, TakesEitherSideOfEqualElements) {
  const Inputs inputs{integers({1, 4}, {1, 3, 3, 5}), integers({1, 1}, {3})};
  EXPECT_EQ(run_kernel("SearchSorted", {}, inputs)[0].at<int64_t>({0, 0}), 1);
  EXPECT_EQ(run_kernel("SearchSorted", {{"right", int64_t{1}}}, inputs)[0].at<int64_t>({0, 0}), 3);
}

TEST(Distances, OfARightTriangle) {
  Inputs inputs{reals({1, 1, 2}, {3, 4}), reals({1, 1, 2}, {0, 0}), reals({}, {2})};
  const Array length = run_kernel("Distances", {}, inputs)[0];
  EXPECT_EQ(length.at<double>({0, 0, 0}), 5);
  inputs.insert(inputs.end(), {length, reals({1, 1, 1}, {10})});
  EXPECT_DOUBLE_EQ(run_kernel("DistancesGrad", {}, inputs)[0].at<double>({0, 0, 1}), 8);
}

TEST(Flip, ReversesRowsOfAnyLength) {
  on_every_target([] {
    const Array x = Array::random({3, 37}, 0);
    const Array y = run_kernel("Flip", {{"axes", std::vector<int64_t>{0, 1}}}, {x})[0];
    for (int64_t i = 0; i < x.numel(); ++i)
      EXPECT_EQ(y.as<float>()[i], x.as<float>()[x.numel() - 1 - i]);
  });
}

TEST(ResampleLine, BlendsAndPools) {
  const auto floats = [](const Dims& shape, const std::vector<float>& values) {
    return Array::of(DType::float32, shape, values);
  };
  const Array x = floats({1, 2}, {4, 8});
  const Inputs doubled{x, integers({1}, {4}), floats({}, {0.5F})};
  EXPECT_EQ(run_kernel("ResampleLine", {{"rule", "linear"}}, doubled)[0].at({0, 1}), 5);
  const AttributeMap gradient{
      {"rule", "mean"}, {"window", std::vector<int64_t>{2, 1, 0}}, {"transposed", int64_t{1}}};
  EXPECT_EQ(run_kernel("ResampleLine", gradient, {x, integers({1}, {3})})[0].at({0, 1}), 6);
}

}  // namespace
}  // namespace ortbridge::testing
