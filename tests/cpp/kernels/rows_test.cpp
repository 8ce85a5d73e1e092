// The kernels that work along rows or by index, against plain references in double.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numeric>

#include "kernel_harness.h"
#include "schema/random.h"

namespace ortbridge::testing {
namespace {

using Row = std::vector<double>;
constexpr int64_t kLengths[] = {1, 3, 16, 37, 600};
constexpr int64_t kRows = 70;
constexpr int64_t kOn = 1;
constexpr double kTolerance = 2e-5;

Row row_of(const Array& matrix, int64_t row) {
  Row values(matrix.shape[1]);
  for (int64_t i = 0; i < matrix.shape[1]; ++i) values[i] = matrix.at({row, i});
  return values;
}

double mean_of(const Row& row) { return std::accumulate(row.begin(), row.end(), 0.0) / row.size(); }
double dot(const Row& a, const Row& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

void expect_close(double actual, double expected) {
  ASSERT_NEAR(actual, expected, kTolerance * (1 + std::abs(expected)));
}

Array padded_matrix(int64_t length, unsigned seed) {
  return Array::random({kRows, length + 5}, seed).narrowed(1, 2, length);
}

void on_every_length(const std::function<void(int64_t)>& check) {
  on_every_target([&] {
    for (const int64_t length : kLengths) {
      SCOPED_TRACE(length);
      check(length);
    }
  });
}

void check_norm(bool centered, int64_t length) {
  constexpr float kDropout = 0.25f, kEpsilon = 0.125f;
  const std::string name = centered ? "LayerNorm" : "RMSNorm";
  const Array x = padded_matrix(length, 1), residual = padded_matrix(length, 2);
  const Array dy = Array::random({length, kRows}, 3).permuted({1, 0});
  const Array weight = Array::random({length}, 4), bias = Array::random({length}, 5);
  const Array seed = Array::of<int64_t>(DType::int64, {}, {77});
  const auto forward = run_kernel(
      name, {{"epsilon", kEpsilon}, {"dropout", kDropout}, {"statistics", kOn}, {"sum", kOn}},
      {x, weight, bias, residual, seed}, centered ? 4 : 3);
  const std::optional<Array> means = centered ? std::optional(forward[1]) : std::nullopt;
  const auto backward =
      run_kernel(name + "Grad", {{"dropout", kDropout}, {"weight_grad", kOn}, {"bias_grad", kOn}},
                 {dy, forward.back(), means, forward[centered ? 2 : 1], weight, residual, seed}, 4);

  Row dweight(length), dbias(length);
  for (int64_t r = 0; r < kRows; ++r) {
    const auto kept = [&](int64_t i) {
      return (random::Stream(77).uniform(r * length + i) >= kDropout) / (1.0 - kDropout);
    };
    Row normal(length), g(length);
    for (int64_t i = 0; i < length; ++i) {
      normal[i] = x.at({r, i}) * kept(i) + residual.at({r, i});
      expect_close(forward.back().at({r, i}), normal[i]);
      g[i] = dy.at({r, i}) * weight.at({i});
    }
    const double mean = centered ? mean_of(normal) : 0;
    for (double& v : normal) v -= mean;
    const double rstd = 1 / std::sqrt(dot(normal, normal) / length + kEpsilon);
    for (double& v : normal) v *= rstd;
    const double level = centered ? mean_of(g) : 0, slope = dot(g, normal) / length;
    for (int64_t i = 0; i < length; ++i) {
      expect_close(forward[0].at({r, i}), normal[i] * weight.at({i}) + bias.at({i}));
      const double dx = (g[i] - level - normal[i] * slope) * rstd + residual.at({r, i});
      expect_close(backward[0].at({r, i}), dx);
      expect_close(backward[3].at({r, i}), dx * kept(i));
      dweight[i] += dy.at({r, i}) * normal[i];
      dbias[i] += dy.at({r, i});
    }
  }
  for (int64_t i = 0; i < length; ++i) {
    expect_close(backward[1].at({i}), dweight[i]);
    expect_close(backward[2].at({i}), dbias[i]);
  }
}

TEST(Norm, LayerNormAndItsGradient) {
  on_every_length([](int64_t length) { check_norm(true, length); });
}

TEST(Norm, RMSNormAndItsGradient) {
  on_every_length([](int64_t length) { check_norm(false, length); });
}

TEST(Norm, DoesNotCancel) {
  on_every_target([] {
    const Array x = Array::of<float>(DType::float32, {4}, {10000, 10001, 10002, 10003});
    expect_close(run_kernel("LayerNorm", {}, {x})[0].at({0}), -1.5 / std::sqrt(1.25001));
    const Array flat = Array::of(DType::float32, {301}, std::vector<float>(301, 1234.567f));
    EXPECT_EQ(run_kernel("LayerNorm", {{"epsilon", 1e-12f}}, {flat})[0].at({0}), 0);
  });
}

TEST(Norm, RefusesOperandsThatDoNotFit) {
  const Array x = Array::random({2, 4}, 1), three = Array::random({3}, 2);
  EXPECT_THROW(run_kernel("LayerNorm", {}, {x, three}), std::invalid_argument);
  EXPECT_THROW(run_kernel("RMSNorm", {}, {x, {}, {}, three}), std::invalid_argument);
  EXPECT_THROW(run_kernel("RMSNormGrad", {}, {x, x, {}, three}), std::invalid_argument);
  EXPECT_THROW(run_kernel("LayerNorm", {}, {Array::random({}, 1)}), std::invalid_argument);
}

TEST(Softmax, AgreesWithItsDefinitionAndSoDoesCrossEntropy) {
  on_every_length([](int64_t length) {
    const Array x = padded_matrix(length, 1), dy = padded_matrix(length, 2);
    const Array dloss = Array::random({kRows}, 3), target = Array::empty(DType::int64, {kRows});
    for (int64_t r = 0; r < kRows; ++r) target.at<int64_t>({r}) = r % 5 == 0 ? -100 : r % length;
    const Array y = run_kernel("Softmax", {}, {x})[0], log = run_kernel("LogSoftmax", {}, {x})[0];
    const Array dx = run_kernel("SoftmaxGrad", {}, {dy, y})[0];
    const Array dlog = run_kernel("LogSoftmaxGrad", {}, {dy, log})[0];
    const auto loss = run_kernel("CrossEntropy", {}, {x, target}, 2);
    const Array dlogits = run_kernel("CrossEntropyGrad", {}, {dloss, x, target, loss[1]})[0];
    for (int64_t r = 0; r < kRows; ++r) {
      Row p = row_of(x, r);
      for (double& v : p) v = std::exp(v);
      const double total = mean_of(p) * length;
      for (double& v : p) v /= total;
      const Row g = row_of(dy, r);
      const double level = dot(g, p), sum = mean_of(g) * length;
      const int64_t label = target.at<int64_t>({r});
      expect_close(loss[0].at({r}), label < 0 ? 0 : -std::log(p[label]));
      for (int64_t i = 0; i < length; ++i) {
        expect_close(y.at({r, i}) / p[i], 1);
        expect_close(log.at({r, i}), std::log(p[i]));
        expect_close(dx.at({r, i}), (g[i] - level) * p[i]);
        expect_close(dlog.at({r, i}), g[i] - p[i] * sum);
        expect_close(dlogits.at({r, i}), label < 0 ? 0 : dloss.at({r}) * (p[i] - (i == label)));
      }
    }
  });
}

TEST(Softmax, InfinitiesAndNaN) {
  on_every_target([] {
    const Array x = Array::of<float>(
        DType::float32, {4, 2}, {-INFINITY, -INFINITY, NAN, -INFINITY, INFINITY, 0, -INFINITY, 5});
    const Array plain = run_kernel("Softmax", {}, {x})[0];
    const Array safe = run_kernel("Softmax", {{"safe", kOn}}, {x})[0];
    for (int64_t r = 0; r < 3; ++r) EXPECT_TRUE(std::isnan(plain.at({r, 1})));
    EXPECT_EQ(row_of(plain, 3), (Row{0, 1}));
    EXPECT_EQ(row_of(safe, 0), (Row{0, 0}));
    EXPECT_TRUE(std::isnan(safe.at({1, 1})));
  });
}

TEST(CrossEntropy, RefusesATargetOutOfRange) {
  const Array target = Array::of<int64_t>(DType::int64, {1}, {4});
  EXPECT_THROW(run_kernel("CrossEntropy", {}, {Array::random({1, 4}, 1), target}, 2),
               std::invalid_argument);
}

std::vector<Array> reduce(const char* kind, const Array& x, const std::vector<int64_t>& axes) {
  const std::string name = kind;
  const bool extra = name == "variance" || name.starts_with("arg");
  return run_kernel("Reduce", {{"kind", name}, {"axes", axes}}, {x}, extra ? 2 : 1);
}

TEST(Reduce, RowsAndColumns) {
  on_every_length([](int64_t length) {
    const Array by_columns = Array::random({length, kRows + 3}, 1).narrowed(1, 1, kRows);
    for (const Array& x : {padded_matrix(length, 2), by_columns.permuted({1, 0})}) {
      const Array sum = reduce("sum", x, {1})[0], least = reduce("min", x, {1})[0];
      const auto spread = reduce("variance", x, {1}), most = reduce("argmax", x, {1});
      for (int64_t r = 0; r < kRows; ++r) {
        const Row row = row_of(x, r);
        const double mean = mean_of(row);
        expect_close(sum.at({r}), mean * length);
        expect_close(spread[0].at({r}), dot(row, row) / length - mean * mean);
        expect_close(spread[1].at({r}), mean);
        EXPECT_EQ(least.at({r}), std::ranges::min(row));
        EXPECT_EQ(most[0].at({r}), std::ranges::max(row));
        EXPECT_EQ(most[1].at<int64_t>({r}), std::ranges::max_element(row) - row.begin());
      }
    }
  });
}

TEST(Reduce, SumsAndCrossEntropyReadBfloat16) {
  on_every_length([](int64_t length) {
    const Array wide = Array::random({5, length}, 1),
                narrow = Array::empty(DType::bfloat16, {5, length});
    for (int64_t i = 0; i < wide.numel(); ++i) {
      narrow.as<uint16_t>()[i] = std::bit_cast<uint32_t>(wide.as<float>()[i]) >> 16;
      wide.as<float>()[i] = std::bit_cast<float>(uint32_t{narrow.as<uint16_t>()[i]} << 16);
    }
    EXPECT_EQ(row_of(reduce("sum", narrow, {0})[0], 0), row_of(reduce("sum", wide, {0})[0], 0));
    EXPECT_EQ(reduce("sum", narrow, {1})[0].at({4}), reduce("sum", wide, {1})[0].at({4}));
    const Array target = Array::of<int64_t>(DType::int64, {5}, {0, 0, -100, 0, length - 1});
    const auto loss = run_kernel("CrossEntropy", {}, {narrow, target}, 2);
    EXPECT_EQ(loss[0].at({4}), run_kernel("CrossEntropy", {}, {wide, target}, 2)[0].at({4}));
    const Array rounded = run_kernel("CrossEntropyGrad", {}, {loss[0], narrow, target, loss[1]})[0];
    const Array exact = run_kernel("CrossEntropyGrad", {}, {loss[0], wide, target, loss[1]})[0];
    for (int64_t i = 0; i < exact.numel(); ++i) {
      const float expected = exact.as<float>()[i];
      ASSERT_NEAR(std::bit_cast<float>(uint32_t{rounded.as<uint16_t>()[i]} << 16), expected,
                  std::abs(expected) / 256);
    }
  });
}

TEST(Reduce, LongSumsAreAccurateAndNaNWins) {
  constexpr int64_t kCount = 1 << 20;
  const Array x = Array::of(DType::float32, {kCount, 2}, std::vector<float>(2 * kCount, 0.1f));
  on_every_target([&] {
    x.at({777777, 1}) = 0.1f;
    EXPECT_NEAR(reduce("sum", x, {0})[0].at({0, 1}), kCount * 0.1, 0.1);
    EXPECT_NEAR(reduce("sum", x, {0, 1})[0].at({}), kCount * 0.2, 0.2);
    EXPECT_EQ(reduce("variance", x, {0})[0].at({}), 0);
    x.at({777777, 1}) = NAN;
    EXPECT_TRUE(std::isnan(reduce("max", x, {0})[0].at({0, 1})));
    EXPECT_TRUE(std::isnan(reduce("min", x, {0, 1})[0].at({})));
    EXPECT_EQ(reduce("argmin", x, {0})[1].at<int64_t>({0, 1}), 777777);
  });
}

TEST(Reduce, EmptyAxesAndBadAxes) {
  const Array x = Array::empty(DType::float32, {2, 0});
  EXPECT_EQ(reduce("sum", x, {1})[0].at({1}), 0);
  EXPECT_EQ(reduce("prod", x, {1})[0].at({1}), 1);
  EXPECT_TRUE(std::isnan(reduce("mean", x, {1})[0].at({1})));
  EXPECT_THROW(reduce("max", x, {1}), std::invalid_argument);
  EXPECT_THROW(reduce("sum", x, {2}), std::invalid_argument);
  EXPECT_THROW(reduce("median", x, {0}), std::invalid_argument);
}

TEST(Scatter, ThreadsShareColumnsAndRowsAreSummedInOrder) {
  constexpr int64_t kCount = 300, kWidth = 200, kSkip = 3;
  const Array values = Array::random({kCount, kWidth}, 1), table = Array::random({5, kWidth}, 2);
  const Array index = Array::empty(DType::int64, {kCount});
  for (int64_t i = 0; i < kCount; ++i) index.at<int64_t>({i}) = i * i % 5 == 4 ? kSkip : i % 3;
  const Array y = run_kernel("ScatterSlices", {{"reduction", "add"}, {"skip", kSkip}},
                             {table, values, index})[0];
  for (int64_t j = 0; j < kWidth; ++j) {
    for (int64_t i = 0; i < kCount; ++i) {
      if (const int64_t row = index.at<int64_t>({i}); row != kSkip)
        table.at({row, j}) += values.at({i, j});
    }
  }
  for (int64_t row = 0; row < 5; ++row) EXPECT_EQ(row_of(y, row), row_of(table, row));
}

TEST(Scatter, UndoesGatherAndWritesNothingAfterABadIndex) {
  for (const std::string kind : {"Slices", "Elements"}) {
    const Array x = Array::random({1, 3}, 1), target = Array::random({1, 3}, 2);
    const Array index =
        Array::of<int64_t>(DType::int64, kind == "Slices" ? Dims{3} : Dims{1, 3}, {2, 0, 1});
    const AttributeMap along{{"axis", kOn}};
    const Array y = run_kernel("Gather" + kind, along, {x, index})[0];
    EXPECT_EQ(row_of(y, 0), (Row{x.at({0, 2}), x.at({0, 0}), x.at({0, 1})}));
    EXPECT_EQ(row_of(run_kernel("Scatter" + kind, along, {target, y, index})[0], 0), row_of(x, 0));
    run_kernel("Scatter" + kind + "InPlace", along, {target, y, index});
    index.as<int64_t>()[2] = -1;
    EXPECT_THROW(run_kernel("Scatter" + kind + "InPlace", along, {target, x, index}),
                 std::invalid_argument);
    EXPECT_EQ(row_of(target, 0), row_of(x, 0));
  }
}

TEST(Sort, AgreesWithTopKAndEndsAtTheRunningMaximum) {
  const Array x = Array::random({2, 300}, 1), three = Array::of<int64_t>(DType::int64, {}, {3});
  const Array sorted = run_kernel("Sort", {{"descending", kOn}}, {x}, 2)[0];
  const Array top = run_kernel("TopK", {{"descending", kOn}}, {x, three}, 2)[0];
  Row expected = row_of(x, 1);
  std::ranges::sort(expected, std::greater());
  EXPECT_EQ(row_of(sorted, 1), expected);
  EXPECT_EQ(row_of(top, 1), Row(expected.begin(), expected.begin() + 3));
  EXPECT_EQ(run_kernel("Scan", {{"kind", "max"}}, {x}, 2)[0].at({1, 299}), expected[0]);
}

}  // namespace
}  // namespace ortbridge::testing
