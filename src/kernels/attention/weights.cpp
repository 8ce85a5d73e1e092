#include "kernels/attention/weights.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention/weights.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/math-inl.h"
#include "kernels/core/random-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::weights {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kPanelWidth>;
using Vector = hn::Vec<Tag>;
using attention::Dropout;
using attention::Scores;
using attention::Span;

constexpr int64_t kLanes = hn::MaxLanes(Tag());
constexpr float kHidden = -std::numeric_limits<float>::infinity();

// What is taken from a row's scores. A row that is all hidden must not give -inf + inf.
HWY_INLINE Vector shift_for(Vector peak) {
  return hn::IfThenZeroElse(hn::Eq(peak, hn::Set(Tag(), kHidden)), peak);
}

HWY_INLINE void fetch_row(std::span<const Upcoming> upcoming, int64_t row) {
  for (const Upcoming& rows : upcoming) {
    for (int64_t j = 0; row < rows.runs && j < rows.length; j += kPanelWidth) {
      __builtin_prefetch(rows.data + row * rows.stride + j, 0, 2);
    }
  }
}

// The first element that `wanted` accepts, or `count`.
template <class D, class Test>
HWY_INLINE int64_t find_first(D d, const hn::TFromD<D>* data, int64_t count, Test wanted) {
  for (int64_t j = 0; j < count; j += hn::Lanes(d)) {
    const intptr_t lane = hn::FindFirstTrue(d, wanted(hn::LoadN(d, data + j, count - j)));
    if (lane >= 0) return std::min(count, j + lane);
  }
  return count;
}

template <class D, class Seen, class Changes>
HWY_INLINE Span find_span(D d, const hn::TFromD<D>* data, int64_t count, Seen seen,
                          Changes changes) {
  const int64_t begin = find_first(d, data, count, seen);
  if (begin == count) return {};
  int64_t end = count;
  for (intptr_t lane = -1; lane < 0; end += lane + 1) {
    const int64_t length = std::min<int64_t>(end, hn::Lanes(d));
    end -= length;
    lane =
        hn::FindLastTrue(d, hn::And(hn::FirstN(d, length), seen(hn::LoadN(d, data + end, length))));
  }
  return {begin, end, find_first(d, data + begin, end - begin, changes) == end - begin};
}

}  // namespace

Span flag_span(const uint8_t* flags, int64_t count) {
  const hn::ScalableTag<uint8_t> d;
  return find_span(
      d, flags, count, [&](auto v) { return hn::Ne(v, hn::Zero(d)); },
      [&](auto v) { return hn::Eq(v, hn::Zero(d)); });
}

Span addend_span(const float* addends, int64_t count, bool sees_all) {
  const Tag d;
  const auto ordinary = [&](Vector v) { return hn::Gt(v, hn::Set(d, -1e20F)); };
  const bool outweighed = sees_all && find_first(d, addends, count, ordinary) < count;
  const Vector limit = hn::Set(d, outweighed ? -1e30F : kHidden);
  return find_span(
      d, addends, count, [&](Vector v) { return hn::Not(hn::Le(v, limit)); },
      [&](Vector v) { return hn::Not(hn::Eq(v, hn::Zero(d))); });
}

void apply_spans(Scores scores, const Span* spans, attention::MaskRows mask) {
  const Tag d;
  const hn::Rebind<uint8_t, Tag> bytes;
  const hn::RebindToSigned<Tag> integers;
  const Vector hidden = hn::Set(d, kHidden);
  for (int64_t r = 0; r < scores.rows; ++r) {
    float* row = scores.data + r * scores.stride;
    const Span span = spans[r];
    for (int64_t j = span.begin / kLanes * kLanes; !span.plain && j < span.end; j += kLanes) {
      const Vector score = hn::Load(d, row + j);
      const int64_t at = r * mask.stride + j;
      if (mask.addends != nullptr) {
        hn::Store(hn::Add(score, hn::LoadN(d, mask.addends + at, span.end - j)), d, row + j);
      } else {
        const auto flags = hn::PromoteTo(integers, hn::LoadN(bytes, mask.flags + at, span.end - j));
        const auto hides = hn::RebindMask(d, hn::Eq(flags, hn::Zero(integers)));
        hn::Store(hn::IfThenElse(hides, hidden, score), d, row + j);
      }
    }
    for (int64_t j = 0; j < span.begin; j += kLanes) {
      const auto hides = hn::FirstN(d, std::min(kLanes, span.begin - j));
      hn::Store(hn::IfThenElse(hides, hidden, hn::Load(d, row + j)), d, row + j);
    }
    for (int64_t j = span.end / kLanes * kLanes; j < scores.columns; j += kLanes) {
      const auto stays = hn::FirstN(d, std::max<int64_t>(span.end - j, 0));
      hn::Store(hn::IfThenElse(stays, hn::Load(d, row + j), hidden), d, row + j);
    }
  }
}

// Each step runs over all rows before the next, so that the rows' reductions overlap.
void weigh(Scores scores, Dropout dropout, float* peak, float* total, float* fade) {
  const Tag d;
  for (int64_t r = 0; r < scores.rows; ++r) {
    const float* row = scores.data + r * scores.stride;
    Vector most = hn::Set(d, peak[r]);
    for (int64_t j = 0; j < scores.columns; j += kLanes) most = hn::Max(most, hn::Load(d, row + j));
    fade[r] = hn::ReduceMax(d, most);
  }
  for (int64_t r = 0; r < scores.rows; r += kLanes) {
    const Vector new_peak = hn::LoadU(d, fade + r);
    const Vector factor =
        math::exp_bounded(d, hn::Sub(hn::LoadU(d, peak + r), shift_for(new_peak)));
    hn::StoreU(new_peak, d, peak + r);
    hn::StoreU(factor, d, fade + r);
  }
  for (int64_t r = 0; r < scores.rows; ++r) {
    float* row = scores.data + r * scores.stride;
    fetch_row(scores.upcoming, r);
    const Vector shift = shift_for(hn::Set(d, peak[r]));
    Vector sum = hn::Zero(d);
    for (int64_t j = 0; j < scores.columns; j += kLanes) {
      const Vector weight = math::exp_bounded(d, hn::Sub(hn::Load(d, row + j), shift));
      sum = hn::Add(sum, weight);
      hn::Store(weight, d, row + j);
    }
    total[r] = total[r] * fade[r] + hn::ReduceSum(d, sum);
  }
  for (int64_t r = 0; dropout.chance > 0 && r < scores.rows; ++r) {
    float* row = scores.data + r * scores.stride;
    const int64_t index = dropout.index + r * dropout.stride;
    for (int64_t j = 0; j < scores.columns; j += kLanes) {
      const auto keeps = dropout_keeps(d, dropout.stream, dropout.chance, index + j);
      hn::Store(hn::IfThenElseZero(keeps, hn::Load(d, row + j)), d, row + j);
    }
  }
}

void weigh_backward(Scores scores, float* gradients, Dropout dropout, const float* statistics,
                    float* means, bool sees_all) {
  const Tag d;
  const Vector gain = hn::Set(d, dropout.gain());
  for (int64_t r = 0; r < scores.rows; ++r) {
    float* row = scores.data + r * scores.stride;
    fetch_row(scores.upcoming, r);
    const Vector shift = shift_for(hn::Set(d, statistics[2 * r]));
    const Vector inverse = hn::Set(d, statistics[2 * r + 1]);
    Vector total = hn::Zero(d);
    for (int64_t j = 0; j < scores.columns; j += kLanes) {
      const Vector power = math::exp_bounded(d, hn::Sub(hn::Load(d, row + j), shift));
      const Vector weight = hn::Mul(power, inverse);
      hn::Store(weight, d, row + j);
      total = hn::MaskedAddOr(total, hn::FirstN(d, scores.columns - j), total, weight);
    }
    // Large scores round otherwise than in the forward pass, and their weights then miss a sum
    // of 1.
    constexpr float kRounding = 4e-7F;
    if (const float mass = sees_all ? hn::ReduceSum(d, total) : 1;
        mass > 0 && std::abs(mass - 1) > kRounding) {
      for (int64_t j = 0; j < scores.columns; j += kLanes) {
        hn::Store(hn::Div(hn::Load(d, row + j), hn::Set(d, mass)), d, row + j);
      }
    }
    float* gradient = gradients + r * scores.stride;
    const int64_t index = dropout.index + r * dropout.stride;
    Vector sum = hn::Zero(d);
    for (int64_t j = 0; j < scores.columns; j += kLanes) {
      const Vector weight = hn::Load(d, row + j);
      Vector incoming = hn::Load(d, gradient + j);
      if (dropout.chance > 0) {
        const auto keeps = dropout_keeps(d, dropout.stream, dropout.chance, index + j);
        incoming = hn::IfThenElseZero(keeps, hn::Mul(incoming, gain));
        hn::Store(incoming, d, gradient + j);
        // The sign tells the next loop what was dropped.
        hn::Store(hn::IfThenElse(keeps, weight, hn::Neg(weight)), d, row + j);
      }
      sum = hn::MulAdd(weight, incoming, sum);
    }
    if (sees_all) means[r] = hn::ReduceSum(d, sum);
  }
  for (int64_t r = 0; r < scores.rows; ++r) {
    float* row = scores.data + r * scores.stride;
    float* gradient = gradients + r * scores.stride;
    const Vector mean = hn::Set(d, means[r]);
    for (int64_t j = 0; j < scores.columns; j += kLanes) {
      const Vector weight = hn::Load(d, row + j);
      hn::Store(hn::Mul(hn::Abs(weight), hn::Sub(hn::Load(d, gradient + j), mean)), d,
                gradient + j);
      if (dropout.chance > 0)
        hn::Store(hn::IfThenZeroElse(hn::Lt(weight, hn::Zero(d)), hn::Mul(weight, gain)), d,
                  row + j);
    }
  }
}

void scale(float* data, int64_t stride, int64_t rows, int64_t columns, const float* factors) {
  const Tag d;
  for (int64_t r = 0; r < rows; ++r, data += stride) {
    const Vector factor = hn::Set(d, factors[r]);
    int64_t j = 0;
    for (; j + kLanes <= columns; j += kLanes)
      hn::StoreU(hn::Mul(hn::LoadU(d, data + j), factor), d, data + j);
    for (; j < columns; ++j) data[j] *= factors[r];
  }
}

void dots(Matrix a, Matrix b, int64_t rows, int64_t columns, float* results) {
  const Tag d;
  for (int64_t r = 0; r < rows; ++r) {
    Vector sum = hn::Zero(d);
    for (int64_t j = 0; j < columns; j += kLanes) {
      sum = hn::MulAdd(hn::LoadN(d, a.from(r, 0).data + j, columns - j),
                       hn::LoadN(d, b.from(r, 0).data + j, columns - j), sum);
    }
    results[r] = hn::ReduceSum(d, sum);
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::weights
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels::attention {

Span span_of_flags(const uint8_t* flags, int64_t count) {
  return ORTBRIDGE_DISPATCH(weights::flag_span)(flags, count);
}

Span span_of_addends(const float* addends, int64_t count, bool sees_all) {
  return ORTBRIDGE_DISPATCH(weights::addend_span)(addends, count, sees_all);
}

void mask_scores(const Scores& scores, const Span* spans, const MaskRows& mask) {
  ORTBRIDGE_DISPATCH(weights::apply_spans)(scores, spans, mask);
}

void weigh_scores(const Scores& scores, const Dropout& dropout, float* peak, float* total,
                  float* fade) {
  ORTBRIDGE_DISPATCH(weights::weigh)(scores, dropout, peak, total, fade);
}

void weigh_gradients(const Scores& scores, float* gradients, const Dropout& dropout,
                     const float* statistics, float* means, bool sees_all) {
  ORTBRIDGE_DISPATCH(weights::weigh_backward)(scores, gradients, dropout, statistics, means,
                                              sees_all);
}

void scale_rows(float* data, int64_t stride, int64_t rows, int64_t columns, const float* factors) {
  ORTBRIDGE_DISPATCH(weights::scale)(data, stride, rows, columns, factors);
}

void dot_rows(const Matrix& a, const Matrix& b, int64_t rows, int64_t columns, float* dots) {
  ORTBRIDGE_DISPATCH(weights::dots)(a, b, rows, columns, dots);
}

}  // namespace ortbridge::kernels::attention
#endif
