#include <gtest/gtest.h>
#include <hwy/base.h>

#include <cmath>
#include <limits>
#include <random>

#include "kernel_harness.h"
#include "schema/convolution_operands.h"

namespace ortbridge::testing {
namespace {

using Pair = std::array<int64_t, 2>;

// A convolution in two dimensions, and its two gradients, summed in float64 from the definition.
struct Case {
  int64_t batch = 1;
  int64_t groups = 1;
  int64_t depth = 1;
  int64_t columns = 1;
  Pair size{};
  Pair kernel{3, 3};
  Pair stride{1, 1};
  Pair pad{1, 1};
  Pair dilation{1, 1};

  int64_t places(int a) const {
    return (size[a] + 2 * pad[a] - (kernel[a] - 1) * dilation[a] - 1) / stride[a] + 1;
  }
  AttributeMap attributes() const {
    return {{"group", groups},
            {"strides", std::vector{stride[0], stride[1]}},
            {"dilations", std::vector{dilation[0], dilation[1]}},
            {"pads", std::vector{pad[0], pad[1], pad[0], pad[1]}}};
  }
};

struct Operands {
  explicit Operands(const Case& c)
      : x(Array::random({c.batch, c.size[0], c.size[1], c.groups * c.depth}, 1)),
        w(Array::random({c.groups * c.columns, c.depth, c.kernel[0], c.kernel[1]}, 2)),
        dy(Array::random({c.batch, c.places(0), c.places(1), c.groups * c.columns}, 3)) {}
  Array x, w, dy;
};

struct Reference {
  Reference(const Case& c, const Operands& o) : y(o.dy.numel()), dx(o.x.numel()), dw(o.w.numel()) {
    const int64_t taps = c.kernel[0] * c.kernel[1];
    const int64_t outputs = c.groups * c.columns;
    for (int64_t pixel = 0; pixel * outputs < y.size(); ++pixel) {
      const int64_t row = pixel / c.places(1);
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t i =
            row % c.places(0) * c.stride[0] + tap / c.kernel[1] * c.dilation[0] - c.pad[0];
        const int64_t j =
            pixel % c.places(1) * c.stride[1] + tap % c.kernel[1] * c.dilation[1] - c.pad[1];
        if (i < 0 || i >= c.size[0] || j < 0 || j >= c.size[1]) continue;
        const int64_t source = (row / c.places(0) * c.size[0] + i) * c.size[1] + j;
        for (int64_t k = 0; k < outputs; ++k) {
          add(o, (source * c.groups + k / c.columns) * c.depth, k * c.depth * taps + tap,
              pixel * outputs + k, c.depth, taps);
        }
      }
    }
  }

  void add(const Operands& o, int64_t in, int64_t weight, int64_t out, int64_t depth,
           int64_t taps) {
    const float* x = o.x.as<float>() + in;
    const float* w = o.w.as<float>() + weight;
    const double dy = o.dy.as<float>()[out];
    double* to[] = {&y[out], &dx[in], &dw[weight]};
    for (int64_t d = 0; d < depth; ++d) {
      *to[0] += static_cast<double>(x[d]) * w[d * taps];
      to[1][d] += dy * w[d * taps];
      to[2][d * taps] += dy * x[d];
    }
  }

  std::vector<double> y, dx, dw;
};

// A sum of n products of standard normal numbers has a size of about sqrt(n).
void expect_close(const Array& got, const std::vector<double>& expected, int64_t terms) {
  ASSERT_EQ(got.numel(), expected.size());
  const double tolerance = 128 * std::numeric_limits<float>::epsilon() * std::sqrt(terms);
  for (size_t i = 0; i < expected.size(); ++i) {
    const double value = got.as<float>()[i];
    if (std::abs(value - expected[i]) <= tolerance || value == expected[i]) continue;
    ASSERT_TRUE(std::isnan(value) && std::isnan(expected[i]))
        << value << " is not " << expected[i] << " at " << i;
  }
}

Array nchw(const Array& image) { return image.permuted({0, 3, 1, 2}); }
Array sizes(const Pair& pair) { return Array::of<int64_t>(DType::int64, {2}, {pair[0], pair[1]}); }

// An epilogue that multiplies the result by `factors`, which have its shape.
void expect_scaled(AttributeMap attributes, Inputs inputs, const Array& factors,
                   std::vector<double> expected, int64_t terms) {
  attributes["epilogue"] = "input float32; input float32; mul float32 %0 %1; output %2";
  Array signs =
      Array::empty(DType::float32, {factors.numel() / factors.shape[3], factors.shape[3]});
  for (size_t i = 0; i < expected.size(); ++i)
    expected[i] *= signs.as<float>()[i] = factors.as<float>()[i] < 0 ? -1 : 0.5F;
  inputs.resize(conv::kEpilogueInputs);
  inputs.emplace_back(signs);
  expect_close(run_kernel("Conv", attributes, inputs)[0], expected, terms);
}

// `given` has the values of `o`, perhaps as bfloat16.
void check(const Case& c, const Operands& o, const Operands& given) {
  const Reference reference(c, o);
  const int64_t taps = c.kernel[0] * c.kernel[1];
  const int64_t outputs = c.groups * c.columns;
  const Array bias = Array::random({outputs}, 4);
  const Array gate = Array::random(o.dy.shape, 5);
  std::vector<double> biased = reference.y;
  std::vector<double> fused = reference.y;
  for (size_t i = 0; i < fused.size(); ++i) {
    biased[i] += bias.as<float>()[i % outputs];
    fused[i] = gate.as<float>()[i] <= 0 ? 0 : std::clamp(biased[i] + o.dy.as<float>()[i], 0.0, 6.0);
  }
  const Array x = nchw(given.x);
  const Array dy = nchw(given.dy);

  on_every_target([&] {
    AttributeMap plain = c.attributes();
    expect_close(run_kernel("Conv", plain, {x, given.w})[0], reference.y, c.depth * taps);
    expect_scaled(plain, {x, given.w, bias}, gate, biased, c.depth * taps);
    expect_close(run_kernel("ConvWeightGrad", plain, {x, dy, sizes(c.kernel)})[0], reference.dw,
                 o.dy.numel() / outputs);

    AttributeMap packed = plain;
    packed.insert({{"packed_channels", outputs}, {"low", 0.0F}, {"high", 6.0F}});
    const Array filter = run_kernel("PackFilter", plain, {given.w})[0];
    expect_close(run_kernel("Conv", packed, {x, filter, bias, nchw(o.dy), {}, nchw(gate)})[0],
                 fused, c.depth * taps);

    plain["transposed"] = int64_t{1};
    const Inputs back{dy, given.w, {}, {}, sizes(c.size)};
    expect_close(run_kernel("Conv", plain, back)[0], reference.dx, c.columns * taps);
    expect_scaled(plain, back, o.x, reference.dx, c.columns * taps);
  });
}

void check(const Case& c, const Operands& o) {
  check(c, o, o);
  SCOPED_TRACE("bfloat16");
  Operands halves = o;
  for (Array* array : {&halves.x, &halves.w, &halves.dy}) *array = cut_to_bfloat16(*array);
  check(c, o, halves);
}

void check(const Case& c) { check(c, Operands(c)); }

TEST(Convolution, RandomGeometries) {
  std::mt19937 generator(7);
  const auto pick = [&](int64_t least, int64_t most) {
    return least + static_cast<int64_t>(generator() % (most - least + 1));
  };
  for (int i = 0; i < 150; ++i) {
    Case c{pick(1, 2), pick(1, 3), pick(1, 20), pick(1, 20)};
    if (i % 3 == 0) c = {pick(1, 2), pick(2, 40), 1, 1};
    if (i % 3 == 1) c = {1, pick(2, 11), pick(1, 8), 1 << pick(0, 3)};
    for (int a = 0; a < 2; ++a) {
      c.kernel[a] = pick(1, 4);
      c.stride[a] = pick(1, 3);
      c.pad[a] = pick(0, 3);
      c.dilation[a] = pick(1, 2);
      c.size[a] = (c.kernel[a] - 1) * c.dilation[a] + pick(1, 12);
    }
    SCOPED_TRACE(i);
    check(c);
  }
}

TEST(Convolution, OperandsOfSeveralBlocks) {
  check({1, 1, 130, 70, {9, 9}, {3, 3}, {2, 2}});
  check({1, 1, 600, 150, {3, 5}, {1, 1}, {1, 1}, {0, 0}});
  check({2, 1, 3, 20, {40, 40}, {7, 7}, {2, 2}, {3, 3}});
}

TEST(Convolution, NoInputChannelsGiveZeros) {
  const Case c{15, 15, 0, 1, {8, 7}, {3, 4}, {1, 3}, {2, 1}};
  const Operands o(c);
  const std::vector<double> zeros(o.dy.numel());
  on_every_target(
      [&] { expect_close(run_kernel("Conv", c.attributes(), {nchw(o.x), o.w})[0], zeros, 1); });
}

TEST(Convolution, LongRowsOfFewChannels) {
  check({2, 1, 3, 20, {9, 55}, {7, 7}, {2, 2}, {3, 3}});
  check({1, 1, 1, 32, {1, 703}, {1, 10}, {1, 5}, {1, 0}});
}

TEST(Convolution, DepthwiseWindowsThatSlide) {
  for (const int64_t width : {3, 4, 5, 7}) {
    for (const int64_t stride : {1, 2}) {
      for (const int64_t length : {14, 16, 37}) {
        check({2, 35, 1, 1, {5, length}, {3, width}, {stride, stride}, {1, width / 2}});
      }
    }
  }
}

Case one_by_one(int64_t batch, int64_t depth, int64_t columns, const Pair& size) {
  return {batch, 1, depth, columns, size, {1, 1}, {1, 1}, {0, 0}};
}

// Writes function(sum + bias) to `image`.
template <class Function>
void activate(const std::vector<double>& sums, const Array& bias, const Array& image,
              const Function& function) {
  for (size_t i = 0; i < sums.size(); ++i)
    image.as<float>()[i] = function(sums[i] + bias.as<float>()[i % bias.numel()]);
}

double limited(double x) { return std::clamp(x, -1.0, 2.0); }

// `c` reads the activated result of a 1x1 convolution of `depth` channels.
void check_expanded(const Case& c, int64_t depth) {
  const Case first = one_by_one(c.batch, depth, c.groups * c.depth, c.size);
  const Operands narrow(first), wide(c);
  const Array bias = Array::random({first.columns}, 4);
  const auto expect = [&](AttributeMap attributes, double (*function)(double)) {
    activate(Reference(first, narrow).y, bias, wide.x, function);
    const std::vector<double> expected = Reference(c, wide).y;
    attributes.merge(c.attributes());
    on_every_target([&] {
      const Array filter = run_kernel("PackFilter", first.attributes(), {narrow.w})[0];
      expect_close(
          run_kernel("Conv", attributes, {nchw(narrow.x), wide.w, {}, {}, {}, {}, filter, bias})[0],
          expected, depth * c.depth * c.kernel[0] * c.kernel[1]);
    });
  };
  expect({{"widening_low", -1.0F}, {"widening_high", 2.0F}}, limited);
  expect({{"widening_epilogue", "input float32; sigmoid float32 %0; mul float32 %0 %1; output %2"}},
         [](double x) { return x / (1 + std::exp(-x)); });
}

// A 1x1 convolution of `columns` channels reads the clamped result of `c`.
void check_projected(const Case& c, int64_t columns) {
  const Case last = one_by_one(c.batch, c.groups * c.columns, columns, {c.places(0), c.places(1)});
  const Operands wide(c), narrow(last);
  const Array bias = Array::random({last.depth}, 4), last_bias = Array::random({columns}, 5);
  activate(Reference(c, wide).y, bias, narrow.x, limited);
  std::vector<double> plain = Reference(last, narrow).y, with_residual = plain;
  for (size_t i = 0; i < plain.size(); ++i) {
    const double sum = plain[i] + last_bias.as<float>()[i % columns];
    plain[i] = std::max(sum, -3.0);
    with_residual[i] = std::max(sum + narrow.dy.as<float>()[i], -3.0);
  }
  AttributeMap attributes = c.attributes();
  attributes.insert(
      {{"low", -1.0F}, {"high", 2.0F}, {"narrowing_channels", columns}, {"narrowing_low", -3.0F}});
  const int64_t terms = last.depth * c.depth * c.kernel[0] * c.kernel[1];
  on_every_target([&] {
    const Array filter = run_kernel("PackFilter", last.attributes(), {narrow.w})[0];
    Inputs inputs{nchw(wide.x), wide.w, bias, {}, {}, {}, {}, {}, filter, last_bias};
    expect_close(run_kernel("Conv", attributes, inputs)[0], plain, terms);
    inputs[conv::kResidual] = nchw(narrow.dy);
    expect_close(run_kernel("Conv", attributes, inputs)[0], with_residual, terms);
  });
}

TEST(Convolution, DepthwiseBesideOneByOne) {
  for (const auto check : {check_expanded, check_projected}) {
    check({2, 6, 1, 1, {4, 5}}, 3);
    check({3, 48, 1, 1, {30, 29}}, 8);
    check({1, 160, 1, 1, {3, 130}}, 4);
    check({2, 37, 1, 1, {21, 26}, {5, 5}, {2, 2}, {2, 2}}, 17);
    check({2, 20, 1, 1, {9, 11}, {3, 3}, {1, 1}, {6, 1}, {6, 1}}, 5);
    check({1, 9, 2, 4, {12, 7}, {2, 3}, {3, 1}, {0, 1}, {2, 2}}, 6);
  }
}

TEST(Convolution, ScalesItsInputBySampleAndChannel) {
  for (const Case& c : {one_by_one(3, 21, 2, {5, 70}), one_by_one(5, 600, 70, {2, 3}),
                        Case{2, 2, 19, 20, {7, 6}, {1, 1}, {2, 1}, {1, 0}}}) {
    const Operands o(c), scaled(c);
    const int64_t channels = c.groups * c.depth, each = o.x.numel() / c.batch;
    const Array scale = Array::random({c.batch, channels, 1, 1}, 4);
    for (int64_t i = 0; i < o.x.numel(); ++i)
      scaled.x.as<float>()[i] *= scale.as<float>()[i / each * channels + i % channels];
    Inputs inputs{nchw(o.x), o.w};
    inputs.resize(conv::kInputScale);
    inputs.emplace_back(scale);
    const std::vector<double> expected = Reference(c, scaled).y;
    on_every_target(
        [&] { expect_close(run_kernel("Conv", c.attributes(), inputs)[0], expected, c.depth); });
  }
}

TEST(Convolution, FewOutputChannels) {
  check({2, 1, 20, 3, {5, 70}, {3, 3}, {1, 1}, {2, 0}, {2, 1}});
  check({2, 1, 3, 20, {9, 8}, {4, 4}, {2, 3}, {1, 1}});
}

TEST(Convolution, WinogradWithFewAndManyTiles) {
  check({2, 1, 70, 67, {7, 8}});
  check({2, 1, 18, 33, {33, 31}, {3, 3}, {1, 1}, {0, 2}});
  check({1, 1, 32, 70, {24, 24}, {3, 3}, {1, 1}, {3, 0}});
}

TEST(Convolution, WinogradDoesNotSpreadInfinityOrNaN) {
  const Case c{1, 1, 32, 32, {16, 16}};
  const Operands o(c);
  o.x.at({0, 5, 5, 3}) = std::numeric_limits<float>::infinity();
  o.dy.at({0, 9, 2, 1}) = std::numeric_limits<float>::quiet_NaN();
  check(c, o);
}

TEST(Convolution, RoundsTheWeightGradientIfAsked) {
  for (const Case& c : {Case{2, 1, 32, 32, {16, 16}}, Case{2, 1, 20, 3, {5, 9}},
                        Case{2, 1, 3, 20, {9, 55}}, Case{2, 35, 1, 1, {5, 14}}}) {
    const Operands o(c);
    const Inputs inputs{nchw(o.x), nchw(o.dy), sizes(c.kernel)};
    AttributeMap rounding = c.attributes();
    rounding["round_to_bfloat16"] = int64_t{1};
    on_every_target([&] {
      const Array exact = run_kernel("ConvWeightGrad", c.attributes(), inputs)[0];
      const Array rounded = run_kernel("ConvWeightGrad", rounding, inputs)[0];
      for (int64_t i = 0; i < exact.numel(); ++i) {
        ASSERT_EQ(rounded.as<float>()[i], hwy::F32FromBF16(hwy::BF16FromF32(exact.as<float>()[i])));
      }
    });
  }
}

TEST(Convolution, RefusesOperandsThatDoNotFit) {
  const Case c{1, 1, 2, 3, {4, 4}};
  const Operands o(c);
  const auto refused = [&](const AttributeMap& changes, const Inputs& inputs) {
    AttributeMap attributes = changes;
    attributes.merge(c.attributes());
    EXPECT_THROW(run_kernel("Conv", attributes, inputs), std::invalid_argument);
  };
  refused({}, {nchw(o.dy), o.w});
  refused({}, {nchw(o.x), cut_to_bfloat16(o.w)});
  refused({{"epilogue", "input float32; output %0"}}, {nchw(o.x), o.w, {}, nchw(o.dy)});
  refused({{"epilogue", "input float32; output %0"}, {"low", 0.0F}}, {nchw(o.x), o.w});
  refused({}, {nchw(o.x), o.w, Array::random({2}, 0)});
  refused({}, {nchw(o.x), o.w, {}, nchw(o.x)});
  for (const int operand : {conv::kExpansionWeight, conv::kProjectionWeight, conv::kInputScale}) {
    Inputs inputs{nchw(o.x), o.w};
    inputs.resize(operand);
    inputs.emplace_back(Array::random({1, 2, 1, 1}, 0));
    refused({}, inputs);
  }
  refused({{"group", int64_t{2}}}, {nchw(o.x), o.w});
  refused({{"strides", std::vector<int64_t>{0, 1}}}, {nchw(o.x), o.w});
  refused({{"dilations", std::vector<int64_t>{9, 1}}}, {nchw(o.x), o.w});
  refused({{"transposed", int64_t{1}}}, {nchw(o.dy), o.w, {}, {}, sizes({-1, 4})});
  refused({{"packed_channels", int64_t{17}}}, {nchw(o.x), Array::random({1, 1, 3, 3, 2, 16}, 0)});
}

}  // namespace
}  // namespace ortbridge::testing
