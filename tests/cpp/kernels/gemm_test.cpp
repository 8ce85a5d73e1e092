#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <random>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

// [batch, rows, columns]: row-major, column-major, with gaps, or one matrix repeated.
Array random_matrices(int64_t batch, int64_t rows, int64_t columns, std::mt19937& random) {
  switch (random() % 6) {
    case 0:
    case 1:
      return Array::random({batch, columns, rows}, random()).permuted({0, 2, 1});
    case 2: {
      Array array = Array::random({batch, rows, 2 * columns}, random());
      array.shape[2] = columns;
      array.strides[2] = 2;
      return array;
    }
    case 3: {
      Array array = Array::random({1, rows, columns}, random());
      array.shape[0] = batch;
      array.strides[0] = 0;
      return array;
    }
    default:
      return Array::random({batch, rows, columns}, random());
  }
}

// Checks the corners and a sample of the other elements, and that all were written.
void check_product(int64_t batch, int64_t rows, int64_t columns, int64_t depth,
                   std::mt19937& random) {
  SCOPED_TRACE(kernels::to_string({batch, rows, columns, depth}));
  const Array a = random_matrices(batch, rows, depth, random);
  Array b = random_matrices(batch, depth, columns, random);
  std::optional<Array> addend;
  if (random() % 3 != 0) {
    addend = random_matrices(batch, rows, columns, random);
    if (random() % 2 == 0) addend->strides[1 + random() % 2] = 0;
  }
  AttributeMap attributes{{"alpha", 0.5F}};
  const bool halves = random() % 3 == 0;
  const Array left = halves ? cut_to_bfloat16(a) : a;
  Array right = halves ? cut_to_bfloat16(b) : b;
  if (random() % 4 == 0) {
    b.strides[0] = 0;
    right.shape = {depth, columns};
    right.strides = {b.strides[1], b.strides[2]};
    right = run_kernel("PackWeight", {}, {right})[0];
    attributes["packed_columns"] = columns;
  }
  on_every_target([&] {
    const Array c = run_kernel("Gemm", attributes, {left, right, addend})[0];
    ASSERT_EQ(c.shape, Dims({batch, rows, columns}));
    const int64_t count = c.numel();
    ASSERT_TRUE(
        std::none_of(c.as<float>(), c.as<float>() + count, [](float x) { return std::isnan(x); }));
    for (int64_t sample = 0; sample < std::min<int64_t>(count, 200); ++sample) {
      const int64_t flat = sample < 2 ? sample * (count - 1) : random() % count;
      const int64_t n = flat / (rows * columns), i = flat / columns % rows, j = flat % columns;
      double sum = 0;
      for (int64_t k = 0; k < depth; ++k) {
        sum += double{a.as<float>()[n * a.strides[0] + i * a.strides[1] + k * a.strides[2]]} *
               b.as<float>()[n * b.strides[0] + k * b.strides[1] + j * b.strides[2]];
      }
      ASSERT_NEAR(c.at({n, i, j}), sum / 2 + (addend ? addend->at({n, i, j}) : 0),
                  1e-6 + 2e-7 * depth);
    }
  });
}

TEST(Gemm, MatchesThePlainSumForSmallSizes) {
  std::mt19937 random(1);
  const int64_t sizes[] = {0, 1, 1, 2, 3, 7, 16, 17, 33, 64, 70};
  const auto size = [&] { return sizes[random() % std::size(sizes)]; };
  for (int trial = 0; trial < 400; ++trial) {
    const int64_t rows = size(), columns = size(), depth = size();
    check_product(1 + random() % 3, rows, columns, depth, random);
  }
}

TEST(Gemm, MatchesThePlainSumAcrossBlocks) {
  std::mt19937 random(2);
  const int64_t sizes[][3] = {{1, 700, 150},    {5, 70, 2100},   {11, 2100, 40}, {1100, 70, 20},
                              {110, 150, 1700}, {100, 600, 130}, {300, 1, 300},  {70, 5, 2100}};
  for (const auto& [rows, columns, depth] : sizes) {
    for (int trial = 0; trial < 6; ++trial)
      check_product(1 + trial / 5, rows, columns, depth, random);
  }
}

TEST(Gemm, RunsAnEpilogueOnEachPart) {
  const std::string scaled = "input float32; input float32; mul float32 %0 %1; ";
  for (const auto& [rows, columns, depth] :
       {std::array<int64_t, 3>{3, 5, 0}, {2, 700, 90}, {110, 150, 900}}) {
    const Array a = Array::random({rows, depth}, 1);
    const Array b = Array::random({depth, columns}, 2);
    const Array factors = Array::random({rows, 1}, 3);
    const Array addend = Array::random({depth == 90 ? 1 : columns}, 4);
    const auto run = [&](const std::string& program, int outputs) {
      return run_kernel("Gemm", {{"epilogue", scaled + program}, {"product_input", int64_t{1}}},
                        {a, b, addend, factors}, outputs);
    };
    on_every_target([&] {
      const Array plain = run_kernel("Gemm", {}, {a, b, addend})[0];
      const std::vector<Array> kept = run("output %1; output %2", 2);
      const std::vector<Array> in_place = run("add float32 %2 %1; output %2; output %3", 2);
      const Array staged = run("cast float64 %2; output %3", 1)[0];
      for (int64_t i = 0; i < plain.numel(); ++i) {
        const float product = plain.as<float>()[i];
        const float expected = product * factors.as<float>()[i / plain.shape[1]];
        ASSERT_EQ(kept[0].as<float>()[i], product);
        ASSERT_EQ(kept[1].as<float>()[i], expected);
        ASSERT_EQ(in_place[0].as<float>()[i], expected);
        ASSERT_NEAR(in_place[1].as<float>()[i], expected + product, 1e-4);
        ASSERT_EQ(staged.as<double>()[i], expected);
      }
    });
  }
}

TEST(Gemm, GroupsAreProductsOfTheirOwn) {
  const std::vector<int64_t> ends{3, 3, 40};
  const Array offsets = Array::of(DType::int64, {3}, ends);
  const Array x = Array::random({42, 9}, 1);
  const Array weights = Array::random({3, 9, 20}, 2);
  const Array y = Array::random({42, 20}, 3);
  on_every_target([&] {
    const Array by_rows = run_kernel("GroupedGemm", {}, {x, weights, offsets})[0];
    const Array by_depth = run_kernel("GroupedGemm", {}, {x.permuted({1, 0}), y, offsets})[0];
    std::vector<double> sums(by_depth.numel());
    for (int64_t i = 0; i < 42; ++i) {
      const int64_t g = std::ranges::upper_bound(ends, i) - ends.begin();
      for (int64_t j = 0; j < 20; ++j) {
        double sum = 0;
        for (int64_t k = 0; g < 3 && k < 9; ++k) {
          sum += x.at({i, k}) * weights.at({g, k, j});
          sums[(g * 9 + k) * 20 + j] += x.at({i, k}) * y.at({i, j});
        }
        ASSERT_NEAR(by_rows.at({i, j}), sum, 1e-5);
      }
    }
    for (size_t i = 0; i < sums.size(); ++i) ASSERT_NEAR(by_depth.as<float>()[i], sums[i], 1e-5);
  });
  EXPECT_THROW(run_kernel("GroupedGemm", {}, {x.narrowed(0, 0, 39), weights, offsets}),
               std::invalid_argument);
}

TEST(Gemm, RefusesOperandsThatDoNotFit) {
  const Array a = Array::random({2, 3, 4}, 1);
  EXPECT_THROW(run_kernel("Gemm", {}, {a, Array::random({5, 6}, 2)}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Gemm", {}, {a, Array::random({3, 4, 6}, 2)}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Gemm", {}, {a, Array::random({4}, 2)}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Gemm", {}, {a, Array::random({4, 6}, 2), Array::random({5}, 3)}),
               std::invalid_argument);
  EXPECT_THROW(
      run_kernel("Gemm", {{"packed_columns", int64_t{17}}}, {a, Array::random({1, 4, 16}, 2)}),
      std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
