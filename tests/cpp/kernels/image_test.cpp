#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kChannels = 19;

Array integers(const Dims& shape, const std::vector<int64_t>& values) {
  return Array::of(DType::int64, shape, values);
}

// Calls `visit` with each index of `shape`.
void for_each_index(const Dims& shape, const std::function<void(const Dims&)>& visit) {
  for (int64_t flat = 0; flat < shape.product(); ++flat) {
    Dims index = shape;
    int64_t rest = flat;
    for (int d = shape.size() - 1; d >= 0; rest /= shape[d--]) index[d] = rest % shape[d];
    visit(index);
  }
}

TEST(MaxPool, FollowsPyTorchOnNaNAndInfinity) {
  const Array x = Array::random({2, kChannels, 9}, 1);
  x.at({0, 1, 3}) = x.at({0, 1, 5}) = std::nanf("");
  for (int64_t i = 0; i < 9; ++i) x.at({1, 18, i}) = -kInfinity;
  const AttributeMap attributes{{"kernel_shape", std::vector<int64_t>{3}},
                                {"strides", std::vector<int64_t>{2}},
                                {"dilations", std::vector<int64_t>{2}},
                                {"pads", std::vector<int64_t>{1, 0}},
                                {"ceil_mode", int64_t{1}}};
  on_every_target([&] {
    const auto pooled = run_kernel("MaxPool", attributes, {x}, 2);
    ASSERT_EQ(pooled[0].shape, (Dims{2, 4, kChannels}));
    for_each_index(pooled[0].shape, [&](const Dims& at) {
      const int64_t first = std::abs(2 * at[1] - 1);
      int64_t best = first;
      for (int64_t i = first; i < std::min<int64_t>(2 * at[1] + 4, 9); i += 2) {
        const float value = x.at({at[0], at[2], i});
        if (value > x.at({at[0], at[2], best}) || std::isnan(value)) best = i;
      }
      EXPECT_EQ(pooled[1].at<int64_t>(at), best);
      EXPECT_EQ(pooled[0].at<uint32_t>(at), x.at<uint32_t>({at[0], at[2], best}));
    });
  });
}

TEST(MaxPool, UnpoolAddsWhereAdaptiveWindowsOverlap) {
  const Array x = Array::random({1, kChannels, 7}, 2);
  const auto pooled = run_kernel("AdaptiveMaxPool", {}, {x, integers({1}, {5})}, 2);
  const Inputs back{pooled[0].permuted({0, 2, 1}), pooled[1].permuted({0, 2, 1}),
                    integers({1}, {7})};
  const Array sums = run_kernel("Unpool", {}, back)[0];
  for_each_index(sums.shape, [&](const Dims& at) {
    int wins = 0;
    for (int64_t place = 0; place < 5; ++place) {
      const float* row = &x.at({0, at[2], 0});
      wins += std::max_element(row + place * 7 / 5, row + (place * 7 + 11) / 5) == row + at[1];
    }
    EXPECT_EQ(sums.at(at), wins * x.at({0, at[2], at[1]}));
  });
  pooled[1].at<int64_t>({0, 0, 0}) = 7;
  EXPECT_THROW(run_kernel("Unpool", {}, back), std::invalid_argument);
}

void check_channel_sums(const Array& x, const Array& dy) {
  for_each_index(x.shape, [&](const Dims& at) { x.at(at) += 10000; });
  const int64_t channels = x.shape[1];
  const double count = static_cast<double>(x.numel()) / channels;
  std::vector<double> mean(channels);
  for_each_index(x.shape, [&](const Dims& at) { mean[at[1]] += x.at(at) / count; });
  on_every_target([&] {
    const auto moments = run_kernel("ChannelMoments", {}, {x}, 2);
    const auto sums = run_kernel("ChannelSums", {}, {dy, x, moments[0]}, 2);
    std::vector<std::array<double, 3>> expected(channels);
    for_each_index(x.shape, [&](const Dims& at) {
      expected[at[1]][0] += std::pow(x.at(at) - mean[at[1]], 2) / count;
      expected[at[1]][1] += dy.at(at);
      expected[at[1]][2] += dy.at(at) * (x.at(at) - moments[0].at({at[1]}));
    });
    for (int64_t c = 0; c < channels; ++c) {
      EXPECT_FLOAT_EQ(moments[0].at({c}), mean[c]);
      EXPECT_NEAR(moments[1].at({c}), expected[c][0], 1e-6);
      EXPECT_NEAR(sums[0].at({c}), expected[c][1], 2e-6 * std::sqrt(count));
      EXPECT_NEAR(sums[1].at({c}), expected[c][2], 2e-6 * std::sqrt(count));
    }
  });
}

TEST(ChannelSums, KeepTheirPrecisionFarFromZeroInBothLayouts) {
  for (const Dims& shape : {Dims{2, 3, 37}, Dims{2, 2, 7000}, Dims{5, 3, 4}})
    check_channel_sums(Array::random(shape, 1), Array::random(shape, 2));
  check_channel_sums(Array::random({3, 333, 83}, 1).permuted({0, 2, 1}),
                     Array::random({3, 83, 333}, 2));
}

TEST(Images, Bfloat16GivesWhatItsFloat32CopyDoes) {
  const Array x = Array::random({2, 9, 83}, 1).permuted({0, 2, 1});
  const Array dy = Array::random({2, 83, 9}, 2);
  const Array narrow_x = cut_to_bfloat16(x);
  const Array narrow_dy = cut_to_bfloat16(dy);
  const Array mean = Array::random({83}, 3);
  const AttributeMap window{{"strides", std::vector<int64_t>{2}},
                            {"kernel_shape", std::vector<int64_t>{3}}};
  const auto expect_same = [](const char* op, const AttributeMap& attributes, const Inputs& wide,
                              const Inputs& narrow) {
    const auto expected = run_kernel(op, attributes, wide, 2);
    const auto got = run_kernel(op, attributes, narrow, 2);
    for (const int i : {0, 1}) {
      EXPECT_EQ(std::memcmp(got[i].data, expected[i].data, got[i].numel() * size_of(got[i].dtype)),
                0)
          << op;
    }
  };
  on_every_target([&] {
    expect_same("MaxPool", window, {x}, {narrow_x});
    expect_same("ChannelMoments", {}, {x}, {narrow_x});
    expect_same("ChannelSums", {}, {dy, x, mean}, {narrow_dy, narrow_x, mean});
  });
}

TEST(Resample, AppliesTapsAndTheirTranspose) {
  const Array rows = integers({2, 2}, {2, 0, -1, 1});
  const Array columns = integers({3, 2}, {3, 3, -1, -1, 0, 1});
  const Array weights = Array::random({3, 2}, 3);
  for (const int64_t channels : {int64_t{1}, int64_t{3}, kChannels}) {
    const Array x = Array::random({2, channels, 3, 4}, 1);
    const Array dy = Array::random({2, channels, 2, 3}, 2);
    on_every_target([&] {
      const Array y =
          run_kernel("Resample", {}, {x, integers({2}, {2, 3}), rows, {}, columns, weights})[0];
      const Array dx = run_kernel("Resample", {{"transposed", int64_t{1}}},
                                  {dy, integers({2}, {3, 4}), rows, {}, columns, weights})[0];
      for_each_index({2, channels, 2, 2, 3, 2}, [&](const Dims& at) {
        const int64_t i = rows.at<int64_t>({at[2], at[3]});
        const int64_t j = columns.at<int64_t>({at[4], at[5]});
        if (i < 0 || j < 0) return;
        const float weight = weights.at({at[4], at[5]});
        y.at({at[0], at[2], at[4], at[1]}) -= weight * x.at({at[0], at[1], i, j});
        dx.at({at[0], i, j, at[1]}) -= weight * dy.at({at[0], at[1], at[2], at[4]});
      });
      for (const Array& rest : {y, dx})
        for_each_index(rest.shape, [&](const Dims& at) { EXPECT_NEAR(rest.at(at), 0, 4e-6); });
    });
  }
}

TEST(SamplePoints, AgreesWithItsGradients) {
  const Array indices = integers({2, 2, 3}, {0, 3, -1, 2, 2, 1, 1, 3, -1, -1, 2, 0});
  const Array weights = Array::random(indices.shape, 1);
  const Array x = Array::random({2, kChannels, 4}, 2);
  const Array dy = Array::random({2, kChannels, 3}, 3);
  on_every_target([&] {
    const Array y = run_kernel("SamplePoints", {}, {indices, weights, x})[0];
    const Array dx = run_kernel("SpreadPoints", {}, {indices, weights, dy, integers({1}, {4})})[0];
    const Array dw = run_kernel("SamplePointsWeightGrad", {}, {indices, dy, x})[0];
    for_each_index({2, 2, 3, kChannels}, [&](const Dims& at) {
      const Dims tap{at[0], at[1], at[2]};
      const int64_t pixel = indices.at<int64_t>(tap);
      if (pixel < 0) return;
      y.at({at[1], at[2], at[3]}) -= weights.at(tap) * x.at({at[1], at[3], pixel});
      dx.at({at[1], pixel, at[3]}) -= weights.at(tap) * dy.at({at[1], at[3], at[2]});
      dw.at(tap) -= x.at({at[1], at[3], pixel}) * dy.at({at[1], at[3], at[2]});
    });
    for (const Array& rest : {y, dx, dw})
      for_each_index(rest.shape, [&](const Dims& at) { EXPECT_NEAR(rest.at(at), 0, 4e-6); });
  });
  EXPECT_THROW(run_kernel("SamplePoints", {}, {indices, weights, dy}), std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
