// Loops over one contiguous row of float32 or bfloat16, a vector at a time. Include after
// <hwy/highway.h>.
//
// A loop's body is a generic lambda of a `Whole` or a `Tail`, which loads and stores its lanes.

#if defined(ORTBRIDGE_SWEEP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_SWEEP_INL_H
#undef ORTBRIDGE_SWEEP_INL_H
#else
#define ORTBRIDGE_SWEEP_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <limits>

#undef ORTBRIDGE_LANES
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument names a parameter.
#define ORTBRIDGE_LANES(at) [&](auto at) HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::sweep {
namespace hn = hwy::HWY_NAMESPACE;

using Tag = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Tag>;
using Brain = hwy::bfloat16_t;
using BrainTag = hn::Rebind<Brain, Tag>;
inline constexpr int64_t kLanes = hn::MaxLanes(Tag());
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float x) { return hn::Set(Tag(), x); }

struct Whole {
  int64_t index;
  HWY_INLINE Vector load(const float* row) const { return hn::LoadU(Tag(), row + index); }
  HWY_INLINE void store(Vector v, float* row) const { hn::StoreU(v, Tag(), row + index); }
  HWY_INLINE Vector load(const Brain* row) const {
    return hn::PromoteTo(Tag(), hn::LoadU(BrainTag(), row + index));
  }
  HWY_INLINE void store(Vector v, Brain* row) const {
    hn::StoreU(hn::DemoteTo(BrainTag(), v), BrainTag(), row + index);
  }
  HWY_INLINE Vector padded(Vector v, float /*padding*/) const { return v; }
};

struct Tail {
  int64_t index;
  size_t count;
  HWY_INLINE Vector load(const float* row) const { return hn::LoadN(Tag(), row + index, count); }
  HWY_INLINE void store(Vector v, float* row) const { hn::StoreN(v, Tag(), row + index, count); }
  HWY_INLINE Vector load(const Brain* row) const {
    return hn::PromoteTo(Tag(), hn::LoadN(BrainTag(), row + index, count));
  }
  HWY_INLINE void store(Vector v, Brain* row) const {
    hn::StoreN(hn::DemoteTo(BrainTag(), v), BrainTag(), row + index, count);
  }
  HWY_INLINE Vector padded(Vector v, float padding) const {
    return hn::IfThenElse(hn::FirstN(Tag(), count), v, splat(padding));
  }
};

template <class Body>
HWY_INLINE void each(int64_t begin, int64_t end, const Body& body) {
  for (; begin + kLanes <= end; begin += kLanes) body(Whole{begin});
  if (begin < end) body(Tail{begin, static_cast<size_t>(end - begin)});
}

template <class Body>
HWY_INLINE void each(int64_t length, const Body& body) {
  each(0, length, body);
}

// A lane adds this many terms in float32 before its sum moves to a double.
inline constexpr int64_t kStretch = 32 * kLanes;

template <class Term>
HWY_INLINE double sum(int64_t length, const Term& term) {
  double total = 0;
  for (int64_t begin = 0; begin < length; begin += kStretch) {
    Vector lanes = splat(0);
    each(
        begin, std::min(length, begin + kStretch),
        ORTBRIDGE_LANES(at) { lanes = hn::Add(lanes, at.padded(term(at), 0)); });
    total += hn::ReduceSum(Tag(), lanes);
  }
  return total;
}

struct Terms {
  Vector first, second;
};

struct Sums {
  double first = 0, second = 0;
};

// Two sums in one pass.
template <class Term>
HWY_INLINE Sums sums(int64_t length, const Term& term) {
  Sums total;
  for (int64_t begin = 0; begin < length; begin += kStretch) {
    Vector first = splat(0), second = splat(0);
    each(
        begin, std::min(length, begin + kStretch), ORTBRIDGE_LANES(at) {
          const Terms terms = term(at);
          first = hn::Add(first, at.padded(terms.first, 0));
          second = hn::Add(second, at.padded(terms.second, 0));
        });
    total.first += hn::ReduceSum(Tag(), first);
    total.second += hn::ReduceSum(Tag(), second);
  }
  return total;
}

// The largest element of a row. A NaN may be passed over.
template <class T>
HWY_INLINE float largest(const T* row, int64_t length) {
  Vector even = splat(-kInfinity), odd = even;
  int64_t i = 0;
  for (; i + 2 * kLanes <= length; i += 2 * kLanes) {
    even = hn::Max(Whole{i}.load(row), even);
    odd = hn::Max(Whole{i + kLanes}.load(row), odd);
  }
  each(
      i, length,
      ORTBRIDGE_LANES(at) { even = hn::Max(at.padded(at.load(row), -kInfinity), even); });
  return hn::ReduceMax(Tag(), hn::Max(even, odd));
}

// Each pass over a row ends in a long wait for its sum. Taking a few rows through one pass before
// the next overlaps those waits, while the rows still fit the first-level cache.
inline constexpr int64_t kMostRowsAtOnce = 8;
HWY_INLINE int64_t rows_at_once(int64_t length) {
  return std::clamp<int64_t>(2048 / std::max<int64_t>(length, 1), 1, kMostRowsAtOnce);
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::sweep
HWY_AFTER_NAMESPACE();

#endif
