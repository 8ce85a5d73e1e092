// LayerNorm, RMSNorm and their gradients, along the last axis of float32 tensors.
//
// LayerNorm, RMSNorm (x, weight?, bias?, residual?, seed?) -> y, mean?, rstd?, sum?
//   normalize sum = dropout(x) + residual. The attribute `statistics` asks for rstd and, of
//   LayerNorm, the mean, both with a last axis of 1; `sum` asks for the sum.
// LayerNormGrad, RMSNormGrad (dy, x, mean?, rstd, weight?, addend?, seed?)
//   -> dx, dweight?, dbias?, dropout(dx)?
//   where `addend` is added to dx. The attributes `weight_grad` and `bias_grad` ask for those two.
#include "kernels/norm/norm.h"

#include "kernels/reduce/reduce.h"

namespace ortbridge::kernels {
namespace {

float dropout_attribute(const AttributeReader& attributes) {
  const float probability = attributes.real("dropout").value_or(0);
  require(probability >= 0 && probability <= 1, "dropout must be in [0, 1], not ", probability);
  return probability;
}

std::optional<RowDropout> dropout_from(Context& context, int seed, float probability) {
  if (!context.has_input(seed)) return std::nullopt;
  return RowDropout{probability,
                    random::Stream(*context.input(seed, DType::int64, 0).as<int64_t>())};
}

// Hands out a node's outputs in order, skipping those that are not wanted.
class Outputs {
 public:
  explicit Outputs(Context& context) : context_(context) {}
  float* next(const Dims& shape, bool wanted = true) {
    return wanted ? context_.output(next_++, DType::float32, shape).as<float>() : nullptr;
  }

 private:
  Context& context_;
  int next_ = 0;
};

template <bool kCentered>
class Norm : public Kernel {
 public:
  explicit Norm(const AttributeReader& attributes)
      : epsilon_(attributes.real("epsilon").value_or(1e-5f)),
        dropout_(dropout_attribute(attributes)),
        statistics_(attributes.integer("statistics").value_or(0)),
        sum_(attributes.integer("sum").value_or(0)) {}

  void run(Context& context) const override {
    const Dims shape = input_with_rows(context, 0).shape;
    const int64_t length = shape[-1];
    require(!sum_ || context.has_input(3) || context.has_input(4),
            "the sum needs a residual or a seed");
    Outputs outputs(context);
    const NormJob job{.length = length,
                      .x = Rows(context, 0, shape),
                      .residual = Rows(context, 3, shape, true),
                      .weight = optional_floats(context, 1, length),
                      .bias = optional_floats(context, 2, length),
                      .dropout = dropout_from(context, 4, dropout_),
                      .epsilon = epsilon_,
                      .centered = kCentered && length > 0,
                      .y = outputs.next(shape),
                      .mean = outputs.next(with_last(shape, 1), statistics_ && kCentered),
                      .rstd = outputs.next(with_last(shape, 1), statistics_),
                      .sum = outputs.next(shape, sum_)};
    if (length == 0 && !statistics_) return;
    context.parallel_ranges(job.x.count(), length, [&](int64_t begin, int64_t end, int) {
      normalize_rows(job, begin, end);
    });
  }

 private:
  float epsilon_, dropout_;
  bool statistics_, sum_;
};

template <bool kCentered>
class NormGrad : public Kernel {
 public:
  explicit NormGrad(const AttributeReader& attributes)
      : dropout_(dropout_attribute(attributes)),
        weight_grad_(attributes.integer("weight_grad").value_or(0)),
        bias_grad_(attributes.integer("bias_grad").value_or(0)) {}

  void run(Context& context) const override {
    const Dims shape = input_with_rows(context, 1).shape;
    const int64_t length = shape[-1], rows = all_but_last(shape).product();
    require(context.has_input(3) && context.has_input(2) == kCentered,
            kCentered ? "it needs the mean and rstd" : "it needs rstd and takes no mean");
    Outputs outputs(context);
    float* dx = outputs.next(shape);
    float* dweight = outputs.next({length}, weight_grad_);
    float* dbias = outputs.next({length}, bias_grad_);
    const NormGradJob job{.length = length,
                          .dy = Rows(context, 0, shape),
                          .x = Rows(context, 1, shape),
                          .addend = Rows(context, 5, shape, true),
                          .mean = optional_floats(context, 2, rows),
                          .rstd = optional_floats(context, 3, rows),
                          .weight = optional_floats(context, 4, length),
                          .dropout = dropout_from(context, 6, dropout_),
                          .dx = dx,
                          .dropped = outputs.next(shape, context.has_input(6))};
    if (length == 0) return;

    // Blocks depend on the shape alone, so the sums come out the same with any number of threads.
    constexpr int64_t kMostBlocks = 256;
    const int64_t block = std::max({int64_t{16}, 16384 / length, rows / kMostBlocks});
    const int64_t blocks = (rows + block - 1) / block;
    const int64_t width = (weight_grad_ + bias_grad_) * length;
    float* shares = context.scratch<float>(blocks * width);
    context.parallel_for(blocks, [&](int64_t task, int) {
      float* share = shares + task * width;
      std::fill_n(share, width, 0.0f);
      norm_gradient_rows(job, task * block, std::min(rows, (task + 1) * block),
                         weight_grad_ ? share : nullptr,
                         bias_grad_ ? share + width - length : nullptr);
    });
    for (float* total : {dweight, dbias}) {
      if (total == nullptr) continue;
      sum_columns({shares, length, 1, blocks, width}, total);
      shares += length;
    }
  }

 private:
  float dropout_;
  bool weight_grad_, bias_grad_;
};

const Register<Norm<true>> kLayerNorm("LayerNorm");
const Register<Norm<false>> kRMSNorm("RMSNorm");
const Register<NormGrad<true>> kLayerNormGrad("LayerNormGrad");
const Register<NormGrad<false>> kRMSNormGrad("RMSNormGrad");

}  // namespace
}  // namespace ortbridge::kernels
