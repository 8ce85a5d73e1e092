// CtcLoss (log_probs, targets, input_lengths, target_lengths) -> loss, gradient?
//
// The loss of connectionist temporal classification (Graves et al., 2006) for each sequence.
// log_probs is float32 [steps, batch, classes]. The targets are rows of a matrix, or lie end to end
// in a vector. The gradient is that of each loss by the logits behind its log_probs, as PyTorch's.
#include <cmath>

#include "kernels/core/rows.h"
#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/norm/ctc_loss.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/math-inl.h"
#include "kernels/core/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

using namespace sweep;

// The log of the summed chances of the three ways to or from each state: staying, one step, and two
// steps where `skips` is 0. `direction` is -1 or 1, and `chances` can be read that far beyond its
// ends.
void join_paths(const float* chances, const float* skips, int direction, int64_t states,
                float* joined) {
  const float *next = chances + direction, *after_next = next + direction;
  each(
      states, ORTBRIDGE_LANES(at) {
        const Vector a = at.load(chances), b = at.load(next);
        const Vector c = hn::Add(at.load(after_next), at.load(skips));
        const Vector top = hn::Max(hn::Max(a, b), hn::Max(c, splat(-3e38f)));
        const Vector total = hn::Add(hn::Add(math::exp_bounded(Tag(), hn::Sub(a, top)),
                                             math::exp_bounded(Tag(), hn::Sub(b, top))),
                                     math::exp_bounded(Tag(), hn::Sub(c, top)));
        at.store(hn::Add(math::log(Tag(), total), top), joined);
      });
}

// y = exp(a + b + shift), where b may be null.
void exp_of_sum(const float* a, const float* b, float shift, int64_t length, float* y) {
  each(
      length, ORTBRIDGE_LANES(at) {
        const Vector both = b != nullptr ? hn::Add(at.load(a), at.load(b)) : at.load(a);
        at.store(math::exp(Tag(), hn::Add(both, splat(shift))), y);
      });
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

// The states that one sequence may pass through: its labels, with a blank round each.
class Alignments {
 public:
  Alignments(std::span<const int64_t> targets, int64_t blank, int64_t steps)
      : states_(2 * std::ssize(targets) + 1),
        steps_(steps),
        labels_(states_, blank),
        skips_(states_ + kMargin, kNever),
        reached_(Dims{steps + 3, states_ + 2 * kMargin}.product(), kNever) {
    for (size_t i = 0; i < targets.size(); ++i) {
      labels_[2 * i + 1] = targets[i];
      if (i > 0 && targets[i] != targets[i - 1]) skips_[2 * i + 1] = 0;
    }
  }

  // `log_probs(t)` gives a step's row.
  float loss(const std::function<const float*(int64_t)>& log_probs) {
    // From a first state that is certain, a step leads to the first blank or the first label.
    row(-1)[0] = 0;
    for (int64_t t = 0; t < steps_; ++t) {
      ORTBRIDGE_DISPATCH(join_paths)(row(t - 1), skips_.data(), -1, states_, row(t));
      emit(log_probs(t), row(t), row(t));
    }
    const float last = row(steps_ - 1)[states_ - 1], before = row(steps_ - 1)[states_ - 2];
    const float top = std::max(last, before) == kNever ? 0 : std::max(last, before);
    return 0 - (std::log(std::exp(last - top) + std::exp(before - top)) + top);
  }

  // After `loss`.
  void write_gradient(const std::function<const float*(int64_t)>& log_probs, float loss,
                      int64_t classes, const std::function<float*(int64_t)>& gradient) {
    float *remaining = row(steps_), *later = row(steps_ + 1);
    later[states_ - 1] = 0;
    std::vector<float> shares(states_);
    for (int64_t t = steps_ - 1; t >= 0; --t) {
      ORTBRIDGE_DISPATCH(join_paths)(later, skips_.data() + kMargin, 1, states_, remaining);
      ORTBRIDGE_DISPATCH(exp_of_sum)(row(t), remaining, loss, states_, shares.data());
      float* out = gradient(t);
      // Where no alignment is possible, all of eager's gradient is NaN.
      const float shift = std::isinf(loss) ? NAN : 0.0f;
      ORTBRIDGE_DISPATCH(exp_of_sum)(log_probs(t), nullptr, shift, classes, out);
      float blanks = 0;
      for (int64_t s = 0; s < states_; s += 2) blanks += shares[s];
      out[labels_[0]] -= blanks;
      for (int64_t s = 1; s < states_; s += 2) out[labels_[s]] -= shares[s];
      emit(log_probs(t), remaining, later);
    }
  }

 private:
  static constexpr int64_t kMargin = 2;

  // From -1 on, the log chance of each state after step t. The last two rows are spare.
  float* row(int64_t t) { return reached_.data() + (t + 1) * (states_ + 2 * kMargin) + kMargin; }

  void emit(const float* log_probs, const float* before, float* after) const {
    for (int64_t s = 0; s < states_; ++s) after[s] = before[s] + log_probs[labels_[s]];
  }

  int64_t states_, steps_;
  std::vector<int64_t> labels_;
  // 0 at a label that differs from the one before, so that the blank between them may be left out.
  std::vector<float> skips_;
  std::vector<float> reached_;
};

std::span<const int64_t> lengths(Context& context, int i, int64_t batch) {
  const Tensor given = context.dense(context.input(i, DType::int64, 1));
  require(given.numel() == batch, "there are ", given.numel(), " lengths for a batch of ", batch);
  return {given.as<int64_t>(), static_cast<size_t>(batch)};
}

std::vector<std::span<const int64_t>> labels_of_each(Context& context, int64_t batch,
                                                     int64_t classes) {
  const Tensor targets = context.dense(context.input(1, DType::int64));
  const bool padded = targets.rank() == 2;
  require(padded ? targets.shape[0] == batch : targets.rank() == 1, "targets of shape ",
          targets.shape, " do not fit a batch of ", batch);
  std::vector<std::span<const int64_t>> all;
  int64_t start = 0;
  for (const int64_t length : lengths(context, 3, batch)) {
    const int64_t room = padded ? targets.shape[1] : targets.numel() - start;
    require(length >= 0 && length <= room, "a target length of ", length,
            " does not fit targets of shape ", targets.shape);
    for (const int64_t label : all.emplace_back(targets.as<int64_t>() + start, length)) {
      require(label >= 0 && label < classes, "Target ", label, " is out of bounds for ", classes,
              " classes");
    }
    start += padded ? room : length;
  }
  require(start == targets.numel(), "the target lengths sum to ", start, ", but there are ",
          targets.numel(), " targets");
  return all;
}

class CtcLoss : public Kernel {
 public:
  explicit CtcLoss(const AttributeReader& attributes)
      : blank_(attributes.integer("blank").value_or(0)) {}

  void run(Context& context) const override {
    const Dims shape = context.input(0, DType::float32, 3).shape;
    const int64_t steps = shape[0], batch = shape[1], classes = shape[2];
    require(blank_ >= 0 && blank_ < classes, "blank must be in label range");
    const Rows log_probs(context, 0, shape);
    const std::span<const int64_t> used = lengths(context, 2, batch);
    for (const int64_t length : used) {
      require(length >= 0 && length <= steps, "an input length of ", length, " does not fit ",
              steps, " steps");
    }
    const auto labels = labels_of_each(context, batch, classes);
    auto* loss = context.output(0, DType::float32, {batch}).as<float>();
    const bool with_gradient = context.output_count() > 1;
    auto* gradient = with_gradient ? context.output(1, DType::float32, shape).as<float>() : nullptr;

    context.parallel_for(batch, [&](int64_t n, int) {
      const auto row = [&](int64_t t) { return log_probs[t * batch + n]; };
      Alignments alignments(labels[n], blank_, used[n]);
      loss[n] = alignments.loss(row);
      if (!with_gradient) return;
      const auto out = [&](int64_t t) { return gradient + (t * batch + n) * classes; };
      alignments.write_gradient(row, loss[n], classes, out);
      for (int64_t t = used[n]; t < steps; ++t) std::fill_n(out(t), classes, 0.0f);
    });
  }

 private:
  int64_t blank_;
};

const Register<CtcLoss> kCtcLoss("CtcLoss");

}  // namespace
}  // namespace ortbridge::kernels
#endif
