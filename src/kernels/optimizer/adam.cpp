#include "kernels/optimizer/adam.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/optimizer/adam.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

using namespace sweep;

void update(const AdamSettings& settings, const AdamTensors& tensors, int64_t begin, int64_t end) {
  const auto constant = [](double x) HWY_ATTR { return splat(static_cast<float>(x)); };
  const auto correction = [&](double beta) {
    return settings.corrects_bias ? 1 - std::pow(beta, tensors.step) : 1.0;
  };
  const AdamRule rule = settings.rule;
  const double root = std::sqrt(correction(settings.beta2));
  const double kept = 1 - settings.learning_rate * settings.weight_decay;
  const double rate = settings.learning_rate / correction(settings.beta1);
  const bool penalizes = rule == AdamRule::l2 && settings.weight_decay != 0;

  const Vector scale = constant(settings.gradient_scale), decay = constant(settings.weight_decay);
  const Vector rest1 = constant(1 - settings.beta1), rest2 = constant(1 - settings.beta2);
  const Vector beta2 = constant(settings.beta2), epsilon = constant(settings.epsilon);
  const Vector before = constant(rule == AdamRule::torch ? kept : 1);
  const Vector after = constant(rule == AdamRule::transformers ? kept : 1);
  const Vector root_scale = constant(rule == AdamRule::torch ? 1 / root : 1);
  const Vector stride = constant(rule == AdamRule::torch ? rate : rate * root);
  // As torch.lerp, the mean moves from the nearer end, so a beta of 0 forgets the past wholly.
  const bool from_gradient = settings.beta1 <= 0.5;
  const Vector weight = from_gradient ? constant(-settings.beta1) : rest1;
  // A local copy, which no store can be thought to change.
  const AdamTensors t = tensors;
  each(
      begin, end, ORTBRIDGE_LANES(at) {
        const Vector p = at.load(t.parameter), past = at.load(t.mean);
        Vector g = hn::Mul(at.load(t.gradient), scale);
        if (penalizes) g = hn::MulAdd(decay, p, g);
        const Vector mean = hn::MulAdd(weight, hn::Sub(g, past), from_gradient ? g : past);
        Vector square = hn::MulAdd(hn::Mul(rest2, g), g, hn::Mul(beta2, at.load(t.square)));
        at.store(mean, t.mean);
        at.store(square, t.square);
        if (t.largest_square != nullptr) {
          const Vector most = at.load(t.largest_square);
          square = hn::IfThenElse(hn::Or(hn::Gt(most, square), hn::IsNaN(most)), most, square);
          at.store(square, t.largest_square);
        }
        const Vector spread = hn::MulAdd(hn::Sqrt(square), root_scale, epsilon);
        const Vector move = hn::Div(hn::Mul(stride, mean), spread);
        at.store(hn::Mul(hn::Sub(hn::Mul(p, before), move), after), t.parameter);
      });
}

double squares(const float* x, int64_t count) {
  return sum(count, ORTBRIDGE_LANES(at) { return hn::Mul(at.load(x), at.load(x)); });
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

// Cuts large tensors and joins small ones, into tasks of about the same work.
class Tasks {
 public:
  struct Piece {
    size_t tensor;
    int64_t begin, end;
  };

  void add(size_t tensor, int64_t count) {
    for (int64_t begin = 0; begin < count; begin += kElements) {
      if (filled_ >= kElements) {
        firsts_.push_back(pieces_.size());
        filled_ = 0;
      }
      pieces_.push_back({tensor, begin, std::min(count, begin + kElements)});
      filled_ += pieces_.back().end - begin;
    }
  }

  int64_t count() const { return std::ssize(firsts_); }

  std::span<const Piece> operator[](int64_t task) const {
    const size_t end = task + 1 < count() ? firsts_[task + 1] : pieces_.size();
    return std::span(pieces_).subspan(firsts_[task], end - firsts_[task]);
  }

 private:
  static constexpr int64_t kElements = 32768;
  std::vector<Piece> pieces_;
  std::vector<size_t> firsts_;
  int64_t filled_ = kElements;
};

}  // namespace

void adam_step(const AdamSettings& settings, std::span<const AdamTensors> tensors,
               const TaskRunner& run) {
  Tasks tasks;
  for (size_t i = 0; i < tensors.size(); ++i) tasks.add(i, tensors[i].count);
  run(tasks.count(), [&](int64_t task) {
    for (const auto& [tensor, begin, end] : tasks[task]) {
      ORTBRIDGE_DISPATCH(update)(settings, tensors[tensor], begin, end);
    }
  });
}

double sum_of_squares(std::span<const std::span<const float>> tensors, const TaskRunner& run) {
  Tasks tasks;
  for (size_t i = 0; i < tensors.size(); ++i) tasks.add(i, std::ssize(tensors[i]));
  std::vector<double> sums(tasks.count());
  run(tasks.count(), [&](int64_t task) {
    for (const auto& [tensor, begin, end] : tasks[task]) {
      sums[task] += ORTBRIDGE_DISPATCH(squares)(tensors[tensor].data() + begin, end - begin);
    }
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace ortbridge::kernels
#endif
