// fold_patch: reduces the rows or the columns of a small float32 matrix.
#include "kernels/core/simd.h"
#include "kernels/reduce/reduce.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/reduce_patch.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace sweep;

template <Fold kFold, class T = float>
struct Folder {
  static constexpr bool kAdds = kFold == Fold::sum || kFold == Fold::squares;
  static constexpr float kStart = kAdds ? 0 : kFold == Fold::max ? -kInfinity : kInfinity;

  static HWY_INLINE Vector term(Vector x, Vector centre) {
    if constexpr (kAdds) x = hn::Sub(x, centre);
    return kFold == Fold::squares ? hn::Mul(x, x) : x;
  }

  static HWY_INLINE Vector join(Vector a, Vector b) {
    if constexpr (kAdds) return hn::Add(a, b);
    const auto beaten = kFold == Fold::max ? hn::Lt(a, b) : hn::Gt(a, b);
    return hn::IfThenElse(hn::Or(beaten, hn::IsNaN(b)), b, a);
  }

  static HWY_INLINE float row(const T* x, int64_t length, float centre) {
    if constexpr (kAdds) {
      return sum(length, ORTBRIDGE_LANES(at) { return term(at.load(x), splat(centre)); });
    } else {
      const auto beats = kFold == Fold::max;
      Vector best = splat(kStart);
      auto unordered = hn::MaskFalse(Tag());
      each(
          length, ORTBRIDGE_LANES(at) {
            const Vector v = at.padded(at.load(x), kStart);
            unordered = hn::Or(unordered, hn::IsNaN(v));
            best = beats ? hn::Max(best, v) : hn::Min(best, v);
          });
      if (!hn::AllFalse(Tag(), unordered)) return std::numeric_limits<float>::quiet_NaN();
      return beats ? hn::ReduceMax(Tag(), best) : hn::ReduceMin(Tag(), best);
    }
  }

  // Joins the four rows from x on, or takes just the first.
  template <class At>
  static HWY_INLINE Vector group(At at, const T* x, int64_t step, bool four, const float* centres) {
    const Vector centre = centres ? at.load(centres) : splat(0);
    const Vector first = term(at.load(x), centre);
    if (!four) return first;
    return join(join(first, term(at.load(x + step), centre)),
                join(term(at.load(x + 2 * step), centre), term(at.load(x + 3 * step), centre)));
  }

  // Reads four rows of memory at a time from end to end, which is what prefetchers like.
  static void columns(const Patch& patch, const float* centres, float* results) {
    const int64_t step = patch.step, whole = patch.width / kLanes * kLanes;
    for (int64_t j = 0; j < whole; j += kLanes) Whole{j}.store(splat(kStart), results);
    // The last columns stay in a register: loading what a masked store wrote would stall.
    const Tail tail{whole, static_cast<size_t>(patch.width - whole)};
    Vector last = splat(kStart);
    for (int64_t i = 0; i < patch.length;) {
      const T* x = static_cast<const T*>(patch.data) + i * step;
      const bool four = i + 4 <= patch.length;
      for (Whole at{0}; at.index < whole; at.index += kLanes) {
        at.store(join(at.load(results), group(at, x, step, four, centres)), results);
      }
      if (tail.count > 0) last = join(last, group(tail, x, step, four, centres));
      i += four ? 4 : 1;
    }
    if (tail.count > 0) tail.store(last, results);
  }

  static void run(const Patch& patch, const float* centres, float* results) {
    if (patch.step != 1) return columns(patch, centres, results);
    for (int64_t line = 0; line < patch.width; ++line) {
      results[line] = row(static_cast<const T*>(patch.data) + line * patch.line_stride,
                          patch.length, centres ? centres[line] : 0);
    }
  }
};

}  // namespace

void fold_lines(Fold fold, const Patch& patch, const float* centres, float* results) {
  switch (fold) {
    case Fold::sum:
      if (patch.is_bfloat16) return Folder<Fold::sum, Brain>::run(patch, centres, results);
      return Folder<Fold::sum>::run(patch, centres, results);
    case Fold::squares:
      return Folder<Fold::squares>::run(patch, centres, results);
    case Fold::max:
      return Folder<Fold::max>::run(patch, centres, results);
    case Fold::min:
      return Folder<Fold::min>::run(patch, centres, results);
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void fold_patch(Fold fold, const Patch& patch, const float* centres, float* results) {
  ORTBRIDGE_DISPATCH(fold_lines)(fold, patch, centres, results);
}

}  // namespace ortbridge::kernels
#endif
