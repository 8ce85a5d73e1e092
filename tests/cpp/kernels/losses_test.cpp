#include <gtest/gtest.h>

#include <cmath>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

Array integers(const std::vector<int64_t>& values) {
  return Array::of<int64_t>(DType::int64, {std::ssize(values)}, values);
}

TEST(LinearCrossEntropy, EqualsItsParts) {
  constexpr int64_t kDepth = 5, kClasses = 7;
  const AttributeMap all{
      {"x_grad", int64_t{1}}, {"weight_grad", int64_t{1}}, {"bias_grad", int64_t{1}}};
  for (const int64_t rows : {4, 1300}) {
    const Array x = Array::random({rows, kDepth}, 1), weight = Array::random({kClasses, kDepth}, 2);
    const Array bias = Array::random({kClasses}, 3);
    std::vector<int64_t> labels(rows);
    for (int64_t i = 0; i < rows; ++i) labels[i] = i % 9 == 2 ? -100 : i % kClasses;
    const Array target = integers(labels);
    const Array logits = run_kernel("Gemm", {}, {x, weight.permuted({1, 0}), bias})[0];
    const std::vector<Array> parts = run_kernel("CrossEntropy", {}, {logits, target}, 2);
    const Array ones = Array::of(DType::float32, {1, rows}, std::vector<float>(rows, 1));
    const Array dlogits = run_kernel("CrossEntropyGrad", {}, {ones, logits, target, parts[1]})[0];
    const std::vector<Array> expected{parts[0], run_kernel("Gemm", {}, {dlogits, weight})[0],
                                      run_kernel("Gemm", {}, {dlogits.permuted({1, 0}), x})[0],
                                      run_kernel("Gemm", {}, {ones, dlogits})[0]};
    on_every_target([&] {
      const auto found = run_kernel("LinearCrossEntropy", all, {x, weight, bias, target}, 4);
      for (size_t k = 0; k < found.size(); ++k) {
        ASSERT_EQ(found[k].numel(), expected[k].numel());
        for (int64_t i = 0; i < found[k].numel(); ++i) {
          const float wanted = expected[k].as<float>()[i];
          ASSERT_NEAR(found[k].as<float>()[i], wanted, 1e-4 * (1 + std::abs(wanted))) << k;
        }
      }
    });
  }
}

// Sums over every path of classes that collapses to `labels`. Class 0 is the blank.
double ctc_loss_by_paths(const Array& log_probs, const std::vector<int64_t>& labels) {
  const int64_t steps = log_probs.shape[0], classes = log_probs.shape[2];
  double total = 0;
  for (int64_t path = 0; path < std::llround(std::pow(classes, steps)); ++path) {
    std::vector<int64_t> read;
    double log_chance = 0;
    for (int64_t t = 0, rest = path, before = 0; t < steps; ++t, rest /= classes) {
      const int64_t label = rest % classes;
      log_chance += log_probs.at({t, 0, label});
      if (label != 0 && label != before) read.push_back(label);
      before = label;
    }
    if (read == labels) total += std::exp(log_chance);
  }
  return -std::log(total);
}

TEST(CtcLoss, SumsOverAllAlignments) {
  const Array log_probs = run_kernel("LogSoftmax", {}, {Array::random({5, 1, 3}, 1)})[0];
  for (const std::vector<int64_t>& labels : {std::vector<int64_t>{}, {1}, {2, 2}, {1, 2, 1}}) {
    on_every_target([&] {
      const Inputs inputs{log_probs, integers(labels), integers({5}),
                          integers({std::ssize(labels)})};
      const std::vector<Array> found = run_kernel("CtcLoss", {}, inputs, 2);
      EXPECT_NEAR(found[0].at({0}), ctc_loss_by_paths(log_probs, labels), 1e-5);
      // The gradient is each class's chance, less the share of the alignments that pass it.
      float& nudged = log_probs.at({2, 0, 1});
      const float before = nudged;
      nudged = before + std::log(2.0f);
      const double share = std::exp(found[0].at({0}) - ctc_loss_by_paths(log_probs, labels)) - 1;
      nudged = before;
      EXPECT_NEAR(found[1].at({2, 0, 1}), std::exp(before) - share, 1e-5);
    });
  }
}

TEST(CtcLoss, RefusesLengthsAndLabelsThatDoNotFit) {
  const Array log_probs = Array::random({5, 1, 3}, 1);
  const auto run = [&](int64_t label, int64_t steps, int64_t length) {
    run_kernel("CtcLoss", {},
               {log_probs, integers({label}), integers({steps}), integers({length})});
  };
  EXPECT_THROW(run(3, 5, 1), std::invalid_argument);
  EXPECT_THROW(run(1, 6, 1), std::invalid_argument);
  EXPECT_THROW(run(1, 5, 2), std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
