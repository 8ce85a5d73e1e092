#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

#include "kernel_harness.h"
#include "schema/random.h"

namespace ortbridge::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kScale = 0.3F;
constexpr int64_t kSeed = 77;

struct Case {
  Array query, key, value, incoming;
  std::optional<Array> mask;
  bool causal = false;
  float dropout = 0;

  AttributeMap attributes() const {
    return {{"scale", kScale}, {"causal", int64_t{causal}}, {"dropout", dropout}};
  }
};

Array zeros(const Dims& shape) {
  Array array = Array::empty(DType::float32, shape);
  std::fill_n(array.as<float>(), array.numel(), 0.0F);
  return array;
}

float* row_of(const Array& array, int64_t b, int64_t h, int64_t i) {
  return &array.at({b, h, i, 0});
}

double dot(const Array& x, const Dims& at_x, const Array& y, const Dims& at_y) {
  const float* left = row_of(x, at_x[0], at_x[1], at_x[2]);
  const float* right = row_of(y, at_y[0], at_y[1], at_y[2]);
  double sum = 0;
  for (int64_t d = 0; d < x.shape[3]; ++d)
    sum += double{left[d * x.strides[3]]} * right[d * y.strides[3]];
  return sum;
}

void add_row(float* target, double factor, const Array& x, const Dims& at) {
  const float* row = row_of(x, at[0], at[1], at[2]);
  for (int64_t d = 0; d < x.shape[3]; ++d) target[d] += factor * row[d * x.strides[3]];
}

std::vector<double> softmax_row(const Case& c, int64_t b, int64_t h, int64_t g, int64_t i) {
  std::vector<double> weights(c.key.shape[2]);
  double peak = -kInfinity;
  for (int64_t j = 0; j < weights.size(); ++j) {
    double& score = weights[j] = kScale * dot(c.query, {b, h, i}, c.key, {b, g, j});
    if (c.mask && c.mask->dtype == DType::float32) score += c.mask->at({b, h, i, j});
    if (c.mask && c.mask->dtype == DType::boolean && !c.mask->at<uint8_t>({b, h, i, j}))
      score = -kInfinity;
    if (c.causal && j > i) score = -kInfinity;
    peak = std::max(peak, score);
  }
  double total = 0;
  for (double& weight : weights) total += weight = peak == -kInfinity ? 0 : std::exp(weight - peak);
  for (double& weight : weights) weight = total == 0 ? 0 : weight / total;
  return weights;
}

// The output, and the gradients of the query, key, value and scores.
std::vector<Array> reference(const Case& c) {
  const int64_t heads = c.query.shape[1], queries = c.query.shape[2], keys = c.key.shape[2];
  std::vector<Array> results{zeros(c.incoming.shape), zeros(c.query.shape), zeros(c.key.shape),
                             zeros(c.value.shape), zeros({c.query.shape[0], heads, queries, keys})};
  for (int64_t row = 0; row < c.query.shape[0] * heads * queries; ++row) {
    const int64_t b = row / queries / heads, h = row / queries % heads, i = row % queries;
    const int64_t g = h / (heads / c.key.shape[1]);
    const std::vector<double> weights = softmax_row(c, b, h, g, i);
    std::vector<double> slopes(keys);
    double mean = 0;
    for (int64_t j = 0; j < keys; ++j) {
      const bool kept = random::Stream(kSeed).uniform(row * keys + j) >= c.dropout;
      const double gain = kept ? 1 / (1.0 - c.dropout) : 0;
      add_row(row_of(results[0], b, h, i), weights[j] * gain, c.value, {b, g, j});
      add_row(row_of(results[3], b, g, j), weights[j] * gain, c.incoming, {b, h, i});
      slopes[j] = gain * dot(c.incoming, {b, h, i}, c.value, {b, g, j});
      mean += weights[j] * slopes[j];
    }
    for (int64_t j = 0; j < keys; ++j) {
      const double slope = results[4].at({b, h, i, j}) = weights[j] * (slopes[j] - mean);
      add_row(row_of(results[1], b, h, i), slope * kScale, c.key, {b, g, j});
      add_row(row_of(results[2], b, g, j), slope * kScale, c.query, {b, h, i});
    }
  }
  return results;
}

void expect_close(const Array& actual, const Array& expected, double tolerance = 3e-5) {
  ASSERT_EQ(actual.shape, expected.shape);
  const Dims& shape = expected.shape;
  for (int64_t row = 0; row < shape[0] * shape[1] * shape[2]; ++row) {
    const int64_t b = row / shape[2] / shape[1], h = row / shape[2] % shape[1], i = row % shape[2];
    const float* found = row_of(actual, b, h, i);
    const float* wanted = row_of(expected, b, h, i);
    for (int64_t d = 0; d < shape[3]; ++d) {
      if (!(std::abs(found[d] - wanted[d]) <= tolerance * (1 + std::abs(wanted[d])))) {
        FAIL() << found[d] << " is not " << wanted[d] << " in row " << row;
      }
    }
  }
}

void check(const Case& c) {
  const std::vector<Array> expected = reference(c);
  const AttributeMap attributes = c.attributes();
  const Array seed = Array::of<int64_t>(DType::int64, {}, {kSeed});
  const Dims by_head{0, 2, 1, 3};
  on_every_target([&] {
    const auto forward =
        run_kernel("Attention", attributes, {c.query, c.key, c.value, c.mask, seed}, 2);
    const Array output = forward[0].permuted(by_head);
    expect_close(output, expected[0]);
    const auto backward =
        run_kernel("AttentionGrad", attributes,
                   {c.query, c.key, c.value, c.mask, seed, c.incoming, output, forward[1]}, 4);
    for (int i = 0; i < 4; ++i) {
      SCOPED_TRACE("gradient " + std::to_string(i));
      expect_close(i < 3 ? backward[i].permuted(by_head) : backward[i], expected[i + 1]);
    }
  });
}

// Each weight is off by 2^-9 of itself at most, and the gradient of its score likewise.
void check_in_bfloat16(const Case& c) {
  constexpr double kTolerance = 8.0 / 256;
  const Array query = cut_to_bfloat16(c.query), key = cut_to_bfloat16(c.key),
              value = cut_to_bfloat16(c.value), incoming = cut_to_bfloat16(c.incoming);
  const std::vector<Array> expected = reference(c);
  const AttributeMap attributes = c.attributes();
  const Array seed = Array::of<int64_t>(DType::int64, {}, {kSeed});
  const Dims by_head{0, 2, 1, 3};
  on_every_kernel([&] {
    const auto forward = run_kernel("Attention", attributes, {query, key, value, c.mask, seed}, 2);
    expect_close(forward[0].permuted(by_head), expected[0], kTolerance);
    const Array output = cut_to_bfloat16(forward[0].permuted(by_head));
    const auto backward =
        run_kernel("AttentionGrad", attributes,
                   {query, key, value, c.mask, seed, incoming, output, forward[1]}, 3);
    for (int i = 0; i < 3; ++i)
      expect_close(backward[i].permuted(by_head), expected[i + 1], kTolerance);
  });
}

Array random_heads(const Dims& s, std::mt19937& random) {
  if (random() % 6 == 0)
    return Array::random({s[0], s[1], s[3], s[2]}, random()).permuted({0, 1, 3, 2});
  return Array::random({s[0], s[2], s[1], s[3]}, random()).permuted({0, 2, 1, 3});
}

// Each row lets a stretch of keys be seen, which may be empty, and may have holes or addends.
Array random_mask(const Dims& shape, std::mt19937& random) {
  Dims distinct = shape;
  for (int d = 0; d < 4; ++d) distinct[d] = random() % (d < 3 ? 2 : 8) == 0 ? 1 : shape[d];
  const unsigned kind = random() % 3;
  const bool plain = random() % 2 == 0;
  Array mask = Array::empty(kind == 0 ? DType::boolean : DType::float32, distinct);
  const float hidden = kind == 1 ? -kInfinity : std::numeric_limits<float>::lowest();
  const int64_t keys = distinct[3];
  for (int64_t start = 0; start < mask.numel(); start += keys) {
    const int64_t begin = random() % (keys / 2 + 1), end = begin + random() % (keys + 1);
    for (int64_t j = 0; j < keys; ++j) {
      const bool seen = j >= begin && j < end && (plain || random() % 4 != 0);
      if (kind == 0) mask.as<uint8_t>()[start + j] = seen;
      if (kind != 0)
        mask.as<float>()[start + j] = !seen ? hidden : plain ? 0.0F : random() % 5 - 2.0F;
    }
  }
  return {mask.broadcast_to(shape), mask.owner};
}

void check_random(int64_t batches, int64_t key_heads, int64_t group, int64_t queries, int64_t keys,
                  std::mt19937& random) {
  const int64_t widths[] = {1, 5, 6, 16, 24};
  const int64_t width = widths[random() % 5], value_width = widths[random() % 5];
  const int64_t heads = key_heads * group;
  SCOPED_TRACE(kernels::to_string({batches, heads, key_heads, queries, keys, width, value_width}));
  Case c{random_heads({batches, heads, queries, width}, random),
         random_heads({batches, key_heads, keys, width}, random),
         random_heads({batches, key_heads, keys, value_width}, random),
         random_heads({batches, heads, queries, value_width}, random)};
  if (random() % 3 != 0) c.mask = random_mask({batches, heads, queries, keys}, random);
  c.causal = random() % 3 == 0;
  c.dropout = random() % 3 == 0 ? 0.25F : 0;
  check(c);
  check_in_bfloat16(c);
}

TEST(Attention, MatchesThePlainFormulaForShortSequences) {
  std::mt19937 random(1);
  const int64_t lengths[] = {0, 1, 1, 2, 7, 16, 33, 53};
  for (int trial = 0; trial < 150; ++trial) {
    const Dims s{1 + trial % 2, 1 + trial / 2 % 2, 1 + trial % 3, lengths[random() % 8],
                 lengths[random() % 8]};
    check_random(s[0], s[1], s[2], s[3], s[4], random);
  }
}

TEST(Attention, MatchesThePlainFormulaAcrossBlocks) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 4; ++trial) {
    check_random(1, 2, 2, 1, 700, random);
    check_random(1, 1, 1, 100, 530, random);
    check_random(1, 1, 1, 270, 270, random);
  }
}

void check_cached_attention() {
  for (const int64_t held : {0, 5, 300}) {
    const int64_t fresh = held == 300 ? 1 : 3;
    const Array length = Array::of<int64_t>(DType::int64, {1}, {held});
    const Array query = Array::random({2, 4, fresh, 8}, 1),
                added = Array::random({2, 2, fresh, 8}, 2);
    const Dims room{2, 2, 2, held + fresh, 8};
    const Array keys = Array::random(room, 3), values = Array::random(room, 4);
    const AttributeMap slot{{"slot", int64_t{1}}};
    const Array actual =
        run_kernel("CachedAttention", slot, {query, added, added, {}, length, keys, values})[0];
    const Array all_keys = run_kernel("Append", slot, {Array::random(room, 3), length, added})[0];
    const Array all_values = run_kernel("Append", slot, {Array::random(room, 4), length, added})[0];
    expect_close(all_keys.narrowed(2, held, fresh), added);
    EXPECT_EQ(keys.at({1, 1, 1, held, 7}), added.at({1, 1, 0, 7}));
    expect_close(actual, run_kernel("Attention", {}, {query, all_keys, all_values})[0]);
    EXPECT_THROW(run_kernel("Append", slot, {keys.narrowed(3, 0, held), length, added}),
                 std::invalid_argument);
  }
}

TEST(Attention, AddsToACacheAndReadsItThere) { on_every_target(check_cached_attention); }

TEST(Attention, PassesNanOn) {
  const Array query = Array::random({1, 1, 20, 4}, 1);
  query.at({0, 0, 3, 1}) = std::numeric_limits<float>::quiet_NaN();
  const Array key = Array::random({1, 1, 20, 4}, 2);
  on_every_target([&] {
    const Array output = run_kernel("Attention", {}, {query, key, key})[0];
    for (int64_t i = 0; i < 20; ++i) EXPECT_EQ(std::isnan(output.at({0, i, 0, 0})), i == 3);
  });
}

TEST(Attention, RefusesOperandsThatDoNotFit) {
  const Array x = Array::random({1, 3, 4, 8}, 1);
  const Array two_heads = Array::random({1, 2, 4, 8}, 2);
  EXPECT_THROW(run_kernel("Attention", {}, {x, two_heads, two_heads}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Attention", {}, {x, x, x, Array::random({5}, 3)}),
               std::invalid_argument);
  EXPECT_THROW(run_kernel("Attention", {{"dropout", 0.5F}}, {x, x, x}), std::invalid_argument);
  EXPECT_THROW(run_kernel("AttentionGrad", {}, {x, x, x, {}, {}, x, x, x}, 3),
               std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
