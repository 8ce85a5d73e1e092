// Softmax and cross-entropy with their gradients, along the last axis of float32 tensors.
//
// Softmax, LogSoftmax (x) -> y. With `safe`, Softmax gives zeros for a row that is all -inf.
// SoftmaxGrad, LogSoftmaxGrad (dy, y) -> dx
// CrossEntropy (logits, target) -> loss, totals
//   gives each row's loss, 0 where the target is `ignore_index`, and its LogSumExp as two numbers.
// CrossEntropyGrad (dloss, logits, target, totals) -> dlogits
// The logits may also be bfloat16, and then so is their gradient.
#include "kernels/norm/softmax.h"

#include <hwy/base.h>

#include <cmath>

#include "kernels/core/rows.h"

namespace ortbridge::kernels {
namespace {

// An exponential costs about as much as moving this many elements.
constexpr int64_t kExpCost = 2;

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float> ? DType::float32 : DType::bfloat16;

// Fills output 0 by calling write(row, that row of the output).
template <class T = float>
void write_rows(Context& context, const Dims& shape,
                const std::type_identity_t<std::function<void(int64_t, T*)>>& write) {
  const Tensor y = context.output(0, kDTypeOf<T>, shape);
  if (y.numel() == 0) return;
  const int64_t length = shape[-1];
  context.parallel_ranges(y.numel() / length, kExpCost * length,
                          [&](int64_t begin, int64_t end, int) {
                            for (; begin < end; ++begin) write(begin, y.as<T>() + begin * length);
                          });
}

template <bool kLog>
class Softmax : public Kernel {
 public:
  explicit Softmax(const AttributeReader& attributes)
      : safe_(attributes.integer("safe").value_or(0)) {}

  void run(Context& context) const override {
    const Dims shape = input_with_rows(context, 0).shape;
    const Rows x(context, 0, shape);
    write_rows(context, shape, [&](int64_t row, float* y) {
      kLog ? log_softmax_row(x[row], shape[-1], y) : softmax_row(x[row], shape[-1], safe_, y);
    });
  }

 private:
  bool safe_;
};

template <auto kGradientRow>
class SoftmaxGrad : public Kernel {
 public:
  explicit SoftmaxGrad(const AttributeReader&) {}

  void run(Context& context) const override {
    const Dims shape = input_with_rows(context, 1).shape;
    const Rows dy(context, 0, shape), y(context, 1, shape);
    write_rows(context, shape,
               [&](int64_t row, float* dx) { kGradientRow(dy[row], y[row], shape[-1], dx); });
  }
};

class Loss : public Kernel {
 public:
  explicit Loss(const AttributeReader& attributes)
      : ignored_(attributes.integer("ignore_index").value_or(-100)) {}

 protected:
  const int64_t* checked_targets(Context& context, int i, const Dims& logits) const {
    const Tensor target = context.dense(context.input(i, DType::int64));
    require(target.shape == all_but_last(logits), "targets of shape ", target.shape,
            " do not fit logits of shape ", logits);
    for (const int64_t value : std::span(target.as<int64_t>(), target.numel())) {
      require(value == ignored_ || (value >= 0 && value < logits[-1]), "Target ", value,
              " is out of bounds for ", logits[-1], " classes");
    }
    return target.as<int64_t>();
  }

  template <class T>
  static float log_chance(T logit, LogSumExp total) {
    return hwy::ConvertScalarTo<float>(logit) - total.largest - total.rest;
  }

  int64_t ignored_;
};

class CrossEntropy : public Loss {
 public:
  using Loss::Loss;

  void run(Context& context) const override {
    context.input(0).dtype == DType::bfloat16 ? run_on<hwy::bfloat16_t>(context)
                                              : run_on<float>(context);
  }

 private:
  template <class T>
  void run_on(Context& context) const {
    const Dims shape = input_with_rows(context, 0).shape;
    const Rows logits(context, 0, shape, false, kDTypeOf<T>);
    const int64_t* target = checked_targets(context, 1, shape);
    auto* loss = context.output(0, DType::float32, all_but_last(shape)).as<float>();
    auto* totals = context.output(1, DType::float32, with_last(shape, 2)).as<LogSumExp>();
    if (logits.count() == 0) return;
    context.parallel_ranges(
        logits.count(), kExpCost * shape[-1], [&](int64_t begin, int64_t end, int) {
          for (int64_t row = begin; row < end; ++row) {
            const T* x = logits.as<T>(row);
            // An ignored row is summed too: a NaN in it reaches PyTorch's gradient.
            const LogSumExp total = totals[row] = log_sum_exp_row(x, shape[-1]);
            loss[row] = target[row] == ignored_ ? 0 : -log_chance(x[target[row]], total);
          }
        });
  }
};

class CrossEntropyGrad : public Loss {
 public:
  using Loss::Loss;

  void run(Context& context) const override {
    context.input(1).dtype == DType::bfloat16 ? run_on<hwy::bfloat16_t>(context)
                                              : run_on<float>(context);
  }

 private:
  template <class T>
  void run_on(Context& context) const {
    const Dims shape = input_with_rows(context, 1).shape;
    const Rows logits(context, 1, shape, false, kDTypeOf<T>);
    const int64_t* target = checked_targets(context, 2, shape);
    require(context.has_input(0) && context.has_input(3), "it needs four inputs");
    const float* dloss = optional_floats(context, 0, logits.count());
    const float* totals = optional_floats(context, 3, 2 * logits.count());
    write_rows<T>(context, shape, [&](int64_t row, T* dlogits) {
      const LogSumExp total{totals[2 * row], totals[2 * row + 1]};
      if (target[row] == ignored_) {
        const float fill = std::isnan(total.rest) ? total.rest : 0.0f;
        std::fill_n(dlogits, shape[-1], hwy::ConvertScalarTo<T>(fill));
        return;
      }
      const T* x = logits.as<T>(row);
      scaled_softmax_row(x, shape[-1], total, dloss[row], dlogits);
      dlogits[target[row]] =
          hwy::ConvertScalarTo<T>(dloss[row] * std::expm1(log_chance(x[target[row]], total)));
    });
  }
};

const Register<Softmax<false>> kSoftmax("Softmax");
const Register<Softmax<true>> kLogSoftmax("LogSoftmax");
const Register<SoftmaxGrad<softmax_gradient_row>> kSoftmaxGrad("SoftmaxGrad");
const Register<SoftmaxGrad<log_softmax_gradient_row>> kLogSoftmaxGrad("LogSoftmaxGrad");
const Register<CrossEntropy> kCrossEntropy("CrossEntropy");
const Register<CrossEntropyGrad> kCrossEntropyGrad("CrossEntropyGrad");

}  // namespace
}  // namespace ortbridge::kernels
