// The float32 vector functions, with the C library's float64 as referee.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

// All binades, the stretch where activations bend, and the special values.
Array arguments() {
  std::vector<float> x{0.0f, -0.0f, INFINITY, -INFINITY, NAN, 1, -1, 0.5f, 1.5f, 2.5f, 88.7f};
  for (uint64_t bits = 1; bits < uint64_t{1} << 32; bits += 100003) {
    x.push_back(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  }
  for (int i = -20000; i <= 20000; ++i) x.push_back(static_cast<float>(i) * 0.00061f);
  for (int i = 1; i < 3000; ++i) x.push_back(static_cast<float>(i * M_PI / 2));
  return Array::of(DType::float32, {static_cast<int64_t>(x.size())}, x);
}

struct Bound {
  std::string name;
  // In units of 2^-23 of the exact result.
  double relative;
  // For a function that cancels in eager PyTorch too, or that may flush a denormal result.
  double absolute = 0;
};

TEST(VectorMath, IsCloseToFloat64) {
  const Array x = arguments();
  const std::vector<Bound> bounds{{"floor", 0},
                                  {"ceil", 0},
                                  {"round", 0},
                                  {"trunc", 0},
                                  {"sqrt", 0.5},
                                  {"rsqrt", 1},
                                  {"exp", 2},
                                  {"expm1", 4},
                                  {"log", 2},
                                  {"log1p", 3},
                                  {"sin", 3},
                                  {"cos", 3},
                                  {"tan", 4},
                                  {"tanh", 4},
                                  {"erf", 2},
                                  {"sigmoid", 3, 3e-39},
                                  {"gelu", 3, 2e-7},
                                  {"gelu_slope", 3, 2e-7},
                                  {"gelu_tanh", 3, 2e-7},
                                  {"gelu_tanh_slope", 3, 3e-6}};
  on_every_target([&] {
    for (const Bound& bound : bounds) {
      const std::string program = "input float32; cast float64 %0; " + bound.name +
                                  " float32 %0; " + bound.name +
                                  " float64 %1; output %2; output %3";
      const auto out = run_kernel("Pointwise", {{"program", program}}, {x}, 2);
      for (int64_t i = 0; i < x.numel(); ++i) {
        const float given = x.at({i});
        const float got = out[0].at({i});
        const double exact = out[1].at<double>({i});
        // As in eager PyTorch, the square in this slope overflows.
        if (bound.name == "gelu_tanh_slope" && std::abs(given) > 1e19) continue;
        const double allowed =
            bound.relative * (0x1p-23 * std::abs(exact) + 0x1p-149) + bound.absolute;
        const bool close = got == static_cast<float>(exact) || std::abs(got - exact) <= allowed;
        if (std::isnan(exact) ? std::isnan(got) : close) continue;
        ADD_FAILURE() << bound.name << "(" << given << ") is " << got << ", not " << exact
                      << ": off by " << std::abs(got - exact) / allowed << " times the bound";
        break;
      }
    }
  });
}

TEST(VectorMath, PowersAreThoseOfTheCLibrary) {
  const Array x = arguments();
  on_every_target([&] {
    for (const float y : {0.0f, 0.3f, 3.0f, -2.5f, 41.0f, 1e30f, INFINITY, NAN}) {
      const Array out = run_kernel(
          "Pointwise", {{"program", "input float32; input float32; pow float32 %0 %1; output %2"}},
          {x, Array::of<float>(DType::float32, {}, {y})})[0];
      for (int64_t i = 0; i < x.numel(); ++i) {
        const float exact = std::pow(x.at({i}), y);
        const float got = out.at({i});
        ASSERT_TRUE(std::isnan(exact) ? std::isnan(got) : std::nextafter(got, exact) == exact)
            << x.at({i}) << " ** " << y;
      }
    }
  });
}

TEST(VectorMath, StaysInRange) {
  on_every_target([] {
    const auto out = run_kernel(
        "Pointwise",
        {{"program",
          "input float32; tanh float32 %0; erf float32 %0; sigmoid float32 %0; concat 0 %1 %2 %3"}},
        {arguments()});
    for (int64_t i = 0; i < out[0].numel(); ++i) ASSERT_FALSE(std::abs(out[0].at({i})) > 1);
  });
}

}  // namespace
}  // namespace ortbridge::testing
