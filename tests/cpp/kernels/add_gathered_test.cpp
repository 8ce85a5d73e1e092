#include <gtest/gtest.h>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

// Each size of a block of columns comes in it.
constexpr int64_t kWidth = 243;

TEST(AddGathered, AddsEachWeightedRowToItsTarget) {
  for (const int64_t count : {6, 5000}) {
    const Array x = Array::random({7, kWidth}, 1), rows = Array::random({5, kWidth}, 2);
    const Array weights = Array::random({count}, 3), expected = Array::random({7, kWidth}, 1);
    std::vector<int64_t> sources(count), targets(count);
    for (int64_t i = 0; i < count; ++i) {
      sources[i] = i * 3 % 5 - (i % 2 == 0 ? 5 : 0);
      targets[i] = i / 3 * i % 7;
      for (int64_t k = 0; k < kWidth; ++k) {
        expected.at({targets[i], k}) += weights.at({i}) * rows.at({i * 3 % 5, k});
      }
    }
    const Inputs inputs{x, rows, Array::of(DType::int64, {count}, sources),
                        Array::of(DType::int64, {count}, targets), weights};
    on_every_target([&] {
      const Array y = run_kernel("AddGathered", {{"wrap_sources", int64_t{1}}}, inputs)[0];
      for (int64_t i = 0; i < y.numel(); ++i) {
        ASSERT_NEAR(y.as<float>()[i], expected.as<float>()[i], 2e-4);
      }
    });
    EXPECT_THROW(run_kernel("AddGathered", {}, inputs), std::invalid_argument);
  }
}

TEST(AddGathered, EachHeadHasItsOwnWeight) {
  const Array x = Array::random({1, 6}, 1), rows = Array::random({1, 6}, 2);
  const Array index = Array::of<int64_t>(DType::int64, {1}, {0});
  const Array weights = Array::random({1, 2}, 3);
  const Array y = run_kernel("AddGathered", {}, {x, rows, index, index, weights})[0];
  for (int64_t k = 0; k < 6; ++k) {
    EXPECT_NEAR(y.at({0, k}), x.at({0, k}) + weights.at({0, k / 3}) * rows.at({0, k}), 1e-6);
  }
  EXPECT_THROW(run_kernel("AddGathered", {}, {x, rows, index, index, Array::random({1, 4}, 4)}),
               std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
