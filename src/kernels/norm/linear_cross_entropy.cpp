// LinearCrossEntropy (x, weight, bias?, target) -> loss, gradients...
//
// `loss` is each row's cross-entropy of the logits x @ weight^T + bias, and 0 where the target is
// `ignore_index`. The gradients are those of the losses' sum, by x, the weight and the bias, each
// if its attribute is set. Only a few hundred rows of logits are in memory at a time.
#include <cmath>

#include "kernels/core/rows.h"
#include "kernels/gemm/formats/format.h"
#include "kernels/gemm/stack.h"
#include "kernels/norm/softmax.h"

namespace ortbridge::kernels {
namespace {

// With fewer, packing the weight and adding to its gradient would show beside the products.
constexpr int64_t kMostRows = 512;

Tensor matrix(float* data, int64_t rows, int64_t columns) {
  return {data, DType::float32, {rows, columns}, {columns, 1}};
}

void fill_with_zeros(const Tensor& dense) { std::fill_n(dense.as<float>(), dense.numel(), 0.0f); }

class LinearCrossEntropy : public Kernel {
 public:
  explicit LinearCrossEntropy(const AttributeReader& attributes)
      : ignored_(attributes.integer("ignore_index").value_or(-100)),
        x_grad_(attributes.integer("x_grad").value_or(0) != 0),
        weight_grad_(attributes.integer("weight_grad").value_or(0) != 0),
        bias_grad_(attributes.integer("bias_grad").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Dims shape = context.input(0, DType::float32, 2).shape;
    const Tensor& weight = context.input(1, DType::float32, 2);
    const int64_t classes = weight.shape[0], depth = shape[1];
    require(weight.shape[1] == depth && weight.numel() > 0, "a weight of shape ", weight.shape,
            " does not fit an input of shape ", shape);
    const Rows x(context, 0, shape);
    const float* bias = optional_floats(context, 2, classes);
    const Tensor targets = context.dense(context.input(3, DType::int64, 1));
    require(targets.numel() == shape[0], "there are ", targets.numel(), " targets for ", shape[0],
            " rows");
    const std::vector<int64_t> rows = rows_that_count(x, depth, targets, classes);

    int outputs = 0;
    const auto output = [&](bool wanted, const Dims& sizes) {
      return wanted ? context.output(outputs++, DType::float32, sizes) : Tensor();
    };
    const Tensor loss = output(true, {shape[0]}), dx = output(x_grad_, shape),
                 dweight = output(weight_grad_, weight.shape),
                 dbias = output(bias_grad_, {classes});
    fill_with_zeros(loss);
    if (x_grad_) fill_with_zeros(dx);
    if (rows.empty()) {
      if (weight_grad_) fill_with_zeros(dweight);
      if (bias_grad_) fill_with_zeros(dbias);
      return;
    }

    const int64_t total = std::ssize(rows), most = ceil_div(total, ceil_div(total, kMostRows));
    auto* inputs = context.scratch<float>(Dims{most, depth}.product());
    auto* scores = context.scratch<float>(Dims{most, classes}.product());
    auto* ones = context.scratch<float>(most);
    std::fill_n(ones, most, 1.0f);
    std::span<char> workspace;
    const auto multiply = [&](Matmul product) {
      weight_format(DType::float32).multiply(context, product, workspace);
    };
    for (int64_t first = 0; first < total; first += most) {
      const int64_t count = std::min(most, total - first);
      const int64_t* row = rows.data() + first;
      for (int64_t i = 0; i < count; ++i) std::copy_n(x[row[i]], depth, inputs + i * depth);
      const Tensor part = matrix(inputs, count, depth), logits = matrix(scores, count, classes);
      Matmul forward{.a = part, .b = transposed(weight), .c = logits};
      if (bias != nullptr) {
        forward.addend = Tensor{const_cast<float*>(bias), DType::float32, logits.shape, {0, 1}};
      }
      multiply(forward);
      context.parallel_ranges(count, 4 * classes, [&](int64_t begin, int64_t end, int) {
        for (int64_t i = begin; i < end; ++i) {
          loss.as<float>()[row[i]] =
              to_gradient(scores + i * classes, classes, targets.as<int64_t>()[row[i]]);
        }
      });
      const auto add_to = [&](const Tensor& sums, const Tensor& a, const Tensor& b) {
        multiply(
            {.a = a, .b = b, .c = sums, .addend = first > 0 ? std::optional(sums) : std::nullopt});
      };
      if (weight_grad_) add_to(dweight, transposed(logits), part);
      if (bias_grad_) add_to(matrix(dbias.as<float>(), 1, classes), matrix(ones, 1, count), logits);
      if (!x_grad_) continue;
      multiply({.a = logits, .b = weight, .c = part});
      for (int64_t i = 0; i < count; ++i) {
        std::copy_n(inputs + i * depth, depth, dx.as<float>() + row[i] * depth);
      }
    }
  }

 private:
  // An ignored row adds nothing, unless it has a NaN or an infinity: those reach eager's gradients.
  std::vector<int64_t> rows_that_count(const Rows& x, int64_t depth, const Tensor& targets,
                                       int64_t classes) const {
    std::vector<int64_t> rows;
    for (int64_t row = 0; row < targets.numel(); ++row) {
      const int64_t target = targets.as<int64_t>()[row];
      require(target == ignored_ || (target >= 0 && target < classes), "Target ", target,
              " is out of bounds for ", classes, " classes");
      const auto is_finite = [](float value) { return std::isfinite(value); };
      if (target != ignored_ || !std::all_of(x[row], x[row] + depth, is_finite)) {
        rows.push_back(row);
      }
    }
    return rows;
  }

  // Gives the row's loss, and leaves its gradient in the place of the logits if any is wanted.
  float to_gradient(float* logits, int64_t classes, int64_t target) const {
    const LogSumExp total = log_sum_exp_row(logits, classes);
    const bool counts = target != ignored_;
    const float log_chance = counts ? logits[target] - total.largest - total.rest : 0;
    if (x_grad_ || weight_grad_ || bias_grad_) {
      scaled_softmax_row(logits, classes, total, counts ? 1.0f : 0.0f, logits);
      if (counts) logits[target] = std::expm1(log_chance);
    }
    return 0 - log_chance;
  }

  int64_t ignored_;
  bool x_grad_, weight_grad_, bias_grad_;
};

const Register<LinearCrossEntropy> kLinearCrossEntropy("LinearCrossEntropy");

}  // namespace
}  // namespace ortbridge::kernels
