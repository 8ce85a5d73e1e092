// Each weight format, on every micro-kernel that this processor runs, against sums in double.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "emulated_vnni.h"
#include "kernel_harness.h"
#include "kernels/gemm/quantize_rows.h"

namespace ortbridge::testing {
namespace {

using Sizes = std::array<int64_t, 3>;
// Rows, columns and depth: each tile's height, ragged edges, several bands and several blocks.
constexpr Sizes kSizes[] = {{1, 16, 64},  {2, 33, 130},  {3, 70, 1},     {4, 32, 192},
                            {5, 9, 65},   {6, 64, 63},   {9, 200, 320},  {13, 31, 200},
                            {40, 48, 96}, {1, 1100, 70}, {130, 140, 129}};

Array packed(const Array& weight, const std::string& format) {
  return run_kernel("PackWeight", {{"format", format}}, {weight})[0];
}

AttributeMap gemm_attributes(const std::string& format, int64_t columns) {
  return {{"format", format}, {"packed_columns", columns}};
}

// [columns, depth]: the weights that the panels stand for.
Array unpacked(const Array& panels, const std::string& format, int64_t columns, int64_t depth) {
  std::vector<int64_t> all(columns);
  std::iota(all.begin(), all.end(), 0);
  AttributeMap attributes = gemm_attributes(format, columns);
  attributes["depth"] = depth;
  return run_kernel("GatherPacked", attributes,
                    {panels, Array::of(DType::int64, {columns}, all)})[0];
}

// The activations that the kernels in use would multiply.
Array rounded_rows(const Array& a) {
  const int64_t rows = a.shape[0], depth = a.shape[1];
  const int64_t groups = kernels::ceil_div(depth, kGroupDepth);
  std::vector<kernels::RowGroup> levels(rows * groups);
  quantize_rows({a.as<float>(), depth}, rows, depth, kernels::integer_kernel(true), levels.data(),
                groups);
  Array result = Array::empty(DType::float32, {rows, groups * kGroupDepth});
  for (size_t i = 0; i < levels.size(); ++i)
    dequantize(levels[i], result.as<float>() + i * kGroupDepth);
  return result;
}

double relative_error(const Array& actual, const Array& expected) {
  double error = 0, size = 0;
  for (int64_t i = 0; i < expected.shape[0]; ++i) {
    for (int64_t j = 0; j < expected.shape[1]; ++j) {
      error += std::pow(double{actual.at({i, j})} - expected.at({i, j}), 2);
      size += std::pow(double{expected.at({i, j})}, 2);
    }
  }
  return std::sqrt(error / size);
}

// a @ columns.T
Array plain_product(const Array& a, const Array& columns) {
  Array c = Array::empty(DType::float32, {a.shape[0], columns.shape[0]});
  for (int64_t i = 0; i < c.shape[0]; ++i) {
    for (int64_t j = 0; j < c.shape[1]; ++j) {
      double sum = 0;
      for (int64_t k = 0; k < columns.shape[1]; ++k)
        sum += double{a.as<float>()[i * a.strides[0] + k]} *
               columns.as<float>()[j * columns.strides[0] + k * columns.strides[1]];
      c.at({i, j}) = static_cast<float>(sum);
    }
  }
  return c;
}

// The kernel must give the exact product of the rounded operands, padding and all.
void check_quantized(const Array& a, const Array& weight, const std::string& format) {
  const int64_t columns = weight.shape[1];
  on_every_kernel([&] {
    const Array panels = packed(weight, format), rows = rounded_rows(a);
    const Array c = run_kernel("Gemm", gemm_attributes(format, columns), {a, panels})[0];
    const Array expected = plain_product(rows, unpacked(panels, format, columns, rows.shape[1]));
    ASSERT_LT(relative_error(c, expected), 1e-5);
  });
}

TEST(Formats, IntegerKernelsAreExactOnTheRoundedOperands) {
  unsigned seed = 0;
  for (const std::string format : {"int8", "int4", "refined_int8"}) {
    for (const auto& [rows, columns, depth] : kSizes) {
      SCOPED_TRACE(format + kernels::to_string({rows, columns, depth}));
      const Array weight = ++seed % 2 == 0 ? Array::random({depth, columns}, seed)
                                           : Array::random({columns, depth}, seed).permuted({1, 0});
      check_quantized(Array::random({rows, depth}, 100 + seed), weight, format);
    }
  }
}

TEST(Formats, AvxVnniIsExactUnderEmulation) {
  const EmulatedVnni emulation;
  if (!emulation.is_on()) GTEST_SKIP() << "It has the instruction, or has no AVX2.";
  for (const std::string format : {"int8", "int4"}) {
    for (const int64_t rows : {1, 2, 3, 4, 5, 6, 11})
      check_quantized(Array::random({rows, 70}, 1), Array::random({70, 20}, 2), format);
  }
  EXPECT_GT(EmulatedVnni::count(), 0);
}

// Operands that point the same way, once rotated, give the largest sums that there can be.
TEST(Formats, ShortSumsNeitherOverflowNorSaturate) {
  constexpr int64_t kCount = 96;
  const Array a = Array::random({kCount, kGroupDepth}, 1);
  std::mt19937 random(2);
  for (int64_t i = 0; i < kCount; ++i) {
    float* row = &a.at({i, 0});
    const int64_t first = random() % 32 * 2, length = int64_t{1} << i % 7;
    for (int64_t k = 0; k < kGroupDepth && i % 8 != 7; ++k)
      row[k] = (k - first + kGroupDepth) % kGroupDepth < length ? (i % 2 == 0 ? 1 : -1) : 0;
    kernels::rotate_back(row);
  }
  for (const std::string format : {"int8", "int4"}) check_quantized(a, a.permuted({1, 0}), format);
}

TEST(Formats, RoundingKeepsToItsBoundAtAnyScale) {
  for (const float scale : {1e-30F, 1e-20F, 1.0F, 1e20F, 1e30F}) {
    const Array x = Array::random({40, 128}, 3);
    x.at({0, 5}) = 100;  // An outlier.
    for (int64_t i = 0; i < x.numel(); ++i) x.as<float>()[i] *= scale;
    on_every_kernel([&] {
      EXPECT_LT(relative_error(rounded_rows(x), x), 0.025);
      for (const auto& [format, bound] : {std::pair("int8", 0.01), std::pair("int4", 0.09)})
        EXPECT_LT(relative_error(unpacked(packed(x.permuted({1, 0}), format), format, 40, 128), x),
                  bound);
    });
  }
}

TEST(Formats, WhatIsNotFiniteStaysSoAndSpreadsNoFurther) {
  const Array a = Array::random({7, 130}, 1), weight = Array::random({130, 40}, 2);
  a.at({1, 129}) = NAN;
  a.at({3, 70}) = -INFINITY;
  std::fill_n(&a.at({5, 0}), 130, 0.0F);
  weight.at({64, 9}) = INFINITY;
  for (const std::string format : {"int8", "int4"}) {
    on_every_kernel([&] {
      const Array c =
          run_kernel("Gemm", gemm_attributes(format, 40), {a, packed(weight, format)})[0];
      for (int64_t i = 0; i < c.numel(); ++i) {
        const int64_t row = i / 40, column = i % 40;
        ASSERT_EQ(std::isfinite(c.as<float>()[i]), row != 1 && row != 3 && column != 9);
        ASSERT_TRUE(row != 5 || column == 9 || c.as<float>()[i] == 0);
      }
    });
  }
}

TEST(Formats, AResultThatPassesQuantizedGivesTheSameAnswer) {
  const Array a = Array::random({50, 70}, 1), bias = Array::random({200}, 2);
  on_every_kernel([&] {
    const Array first = packed(Array::random({70, 200}, 3), "int8");
    const Array second = packed(Array::random({200, 20}, 4), "int4");
    AttributeMap producer = gemm_attributes("int8", 200), reader = gemm_attributes("int4", 20);
    producer["epilogue"] = "input float32; gelu float32 %0; output %1";
    producer["alpha"] = 0.25F;
    const auto both = [&] {
      return run_kernel("Gemm", reader,
                        {run_kernel("Gemm", producer, {a, first, bias})[0], second})[0];
    };
    const Array apart = both();
    producer["quantized_output"] = int64_t{1};
    reader["quantized_depth"] = int64_t{200};
    EXPECT_EQ(relative_error(both(), apart), 0);
  });
}

// Whole numbers from -128 to 127, as float32 and as `dtype`, which holds them all exactly.
std::pair<Array, Array> whole_numbers(const Dims& shape, DType dtype, unsigned seed) {
  std::mt19937 random(seed);
  const Array wide = Array::empty(DType::float32, shape);
  for (int64_t i = 0; i < wide.numel(); ++i) {
    const int any = static_cast<int>(random() % 256) - 128;
    wide.as<float>()[i] = seed % 3 == 0 ? (any < 100 ? -128 : 127) : any;
  }
  const std::string program =
      "input float32; cast " + std::string(name_of(dtype)) + " %0; output %1";
  return {wide, run_kernel("Pointwise", {{"program", program}}, {wide})[0]};
}

TEST(Formats, WholeNumbersGiveExactProducts) {
  unsigned seed = 0;
  for (const auto& [rows, columns, depth] : kSizes) {
    for (const std::string format : {"exact_int8", "plain_int8", "float16", "bfloat16"}) {
      SCOPED_TRACE(format + kernels::to_string({rows, columns, depth}));
      const WeightLayout& layout = *weight_layout(format);
      const auto [wide_a, a] =
          whole_numbers({rows, depth}, layout.is_integer() ? DType::int8 : DType::float32, ++seed);
      for (const bool by_rows : {false, true}) {
        const auto [wide, narrow] = whole_numbers(
            by_rows ? Dims{depth, columns} : Dims{columns, depth}, layout.source, seed);
        const Array b = by_rows ? narrow : narrow.permuted({1, 0});
        const Array expected = plain_product(wide_a, by_rows ? wide.permuted({1, 0}) : wide);
        const Array left = a;
        on_every_kernel([&] {
          const Inputs operands{left, packed(b, format)};
          const AttributeMap attributes = gemm_attributes(format, b.shape[1]);
          ASSERT_EQ(relative_error(run_kernel("Gemm", attributes, operands)[0], expected), 0);
          if (layout.is_integer()) return;
          ASSERT_EQ(relative_error(run_kernel("Gemm", {}, {left, b})[0], expected), 0);
        });
      }
    }
  }
}

TEST(Formats, Float16KeepsItsInfinities) {
  const Array b = Array::of<uint16_t>(DType::float16, {1, 3}, {0x7C00, 0x7E00, 0x7BFF});
  on_every_target([&] {
    const Array c = run_kernel("Gemm", {}, {Array::of<float>(DType::float32, {1, 1}, {1}), b})[0];
    EXPECT_EQ(c.at({0, 0}), INFINITY);
    EXPECT_TRUE(std::isnan(c.at({0, 1})));
    EXPECT_EQ(c.at({0, 2}), 65504);
  });
}

// Channels-last in memory, as the kernel writes them.
Array image_with_mean(const Dims& shape, float mean, unsigned seed) {
  const Array x = Array::random({shape[0], shape[2], shape[3], shape[1]}, seed);
  for (int64_t i = 0; i < x.numel(); ++i) x.as<float>()[i] += mean * (i % shape[1] % 3);
  return x.permuted({0, 3, 1, 2});
}

TEST(Formats, ConvolutionsAreNearTheirFloatAnswers) {
  struct Case {
    std::string format;
    int64_t kernel, stride, pad, size, channels;
    float mean;
    double bound;
  };
  // With a large mean, only the refined format's error stays small beside the pixels' spread.
  const Case cases[] = {
      {"int8", 3, 1, 1, 7, 64, 0, 0.02},           {"int8", 3, 2, 0, 9, 70, 0, 0.02},
      {"int4", 2, 1, 1, 5, 128, 0, 0.12},          {"int8", 1, 1, 1, 3, 64, 0, 0.02},
      {"refined_int8", 1, 1, 0, 2, 64, 0, 0.02},   {"refined_int8", 1, 1, 0, 11, 100, 20, 0.002},
      {"refined_int8", 1, 2, 0, 10, 64, 20, 0.002}};
  for (const Case& c : cases) {
    SCOPED_TRACE(c.format + kernels::to_string({c.kernel, c.stride, c.size}));
    const int64_t columns = 40, groups = kernels::ceil_div(c.channels, kGroupDepth);
    const Array x = image_with_mean({2, c.channels, c.size, c.size}, c.mean, 1);
    Array taps = Array::random({columns, c.kernel, c.kernel, groups * kGroupDepth}, 2);
    for (int64_t i = 0; i < taps.numel(); ++i)
      taps.as<float>()[i] *= i % taps.shape[3] < c.channels ? 1 : 0;
    const Array weight = taps.narrowed(3, 0, c.channels).permuted({0, 3, 1, 2});
    taps.shape = {taps.numel() / columns, columns};
    taps.strides = {1, taps.shape[0]};
    const Array bias = Array::random({columns}, 3);
    AttributeMap attributes{{"strides", std::vector{c.stride, c.stride}},
                            {"dilations", std::vector<int64_t>{1, 1}},
                            {"pads", std::vector(4, c.pad)},
                            {"low", -3.0F}};
    const Dims shape = run_kernel("Conv", attributes, {x, weight})[0].shape;
    const Array residual = image_with_mean({2, columns, shape[1], shape[2]}, 0, 4);
    const auto as_matrix = [&](const Array& filter) {
      Array y = run_kernel("Conv", attributes, {x, filter, bias, residual})[0];
      y.shape = {y.numel() / columns, columns};
      y.strides = {columns, 1};
      return y;
    };
    const Array expected = as_matrix(weight);
    attributes.insert({{"format", c.format}, {"packed_channels", columns}});
    on_every_kernel([&] {
      Array panels = packed(taps, c.format);
      panels.shape = {panels.shape[0], c.kernel, c.kernel, groups, panels.shape[2]};
      panels.strides = kernels::dense_strides(panels.shape);
      EXPECT_LT(relative_error(as_matrix(panels), expected), c.bound);
    });
  }
}

TEST(Formats, RefusesWhatDoesNotFit) {
  const Array a = Array::random({2, 70}, 1), panels = packed(Array::random({70, 20}, 2), "int8");
  EXPECT_THROW(packed(a, "int3"), std::invalid_argument);
  EXPECT_THROW(run_kernel("Gemm", gemm_attributes("int4", 20), {a, panels}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Gemm", gemm_attributes("int8", 40), {a, panels}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Gemm", gemm_attributes("exact_int8", 20), {a, panels}),
               std::invalid_argument);
  EXPECT_THROW(run_kernel("Gemm", {{"packed_columns", int64_t{20}}}, {a, panels}),
               std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
