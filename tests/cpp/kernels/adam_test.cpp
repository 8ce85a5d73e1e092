#include "kernels/optimizer/adam.h"

#include <gtest/gtest.h>

#include <cmath>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

void backwards(int64_t tasks, const std::function<void(int64_t)>& body) {
  while (tasks-- > 0) body(tasks);
}

TEST(Adam, MatchesTheFormulaAtEveryLength) {
  on_every_target([] {
    const kernels::AdamSettings settings{
        kernels::AdamRule::torch, 0.1, 0.9, 0.99, 1e-3, 0.2, true, -0.5};
    std::vector<std::array<Array, 5>> arrays;
    std::vector<kernels::AdamTensors> tensors;
    for (const int64_t count : {0, 1, 17, 70001, 31}) {
      auto& a = arrays.emplace_back();
      for (unsigned i = 0; i < 5; ++i) a[i] = Array::random({count}, i);
      for (int64_t i = 0; i < count; ++i) a[3].at({i}) = std::abs(a[3].at({i}));
      tensors.push_back({count, 3, a[0].as<float>(), a[1].as<float>(), a[2].as<float>(),
                         a[3].as<float>(), a[4].as<float>()});
    }
    std::vector<std::array<double, 4>> expected;
    std::vector<std::span<const float>> gradients;
    double squares = 0;
    for (const auto& t : tensors) {
      gradients.emplace_back(t.gradient, t.count);
      for (int64_t i = 0; i < t.count; ++i) {
        const double g = -0.5 * t.gradient[i], mean = 0.9 * t.mean[i] + 0.1 * g;
        const double square = 0.99 * t.square[i] + 0.01 * g * g;
        const double largest = std::max<double>(square, t.largest_square[i]);
        const double spread = std::sqrt(largest / (1 - std::pow(0.99, 3))) + 1e-3;
        const double moved = t.parameter[i] * 0.98 - 0.1 * mean / (1 - std::pow(0.9, 3)) / spread;
        expected.push_back({moved, mean, square, largest});
        squares += 4 * g * g;
      }
    }
    EXPECT_NEAR(kernels::sum_of_squares(gradients, backwards), squares, 1e-6 * squares);
    kernels::adam_step(settings, tensors, backwards);
    auto next = expected.begin();
    for (const auto& a : arrays) {
      for (int64_t i = 0; i < a[0].numel(); ++i, ++next) {
        for (int k = 0; k < 4; ++k) ASSERT_NEAR(a[k + 1].at({i}), (*next)[k], 3e-6);
      }
    }
  });
}

}  // namespace
}  // namespace ortbridge::testing
