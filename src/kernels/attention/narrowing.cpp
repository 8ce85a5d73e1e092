#include "kernels/attention/narrowing.h"

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention/narrowing.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::narrowing {
namespace {

using namespace lanes;

// The nearest bfloat16 is the upper half. A half goes away from zero. A NaN here is the processor's
// own or was a bfloat16, so its lower half is empty and it stays one.
HWY_INLINE hn::Vec<Words> rounded(const float* from) {
  return hn::Add(hn::BitCast(Words(), load(from)), hn::Set(Words(), 0x8000));
}

}  // namespace

void along(const attention::Scores block, float* pairs) {
  const hn::Repartition<uint16_t, Tag> halves;
  for (int64_t r = 0; r < block.rows; ++r) {
    const float* row = block.data + r * block.stride;
    for (int64_t j = 0; j < block.columns; j += 2 * kLanes) {
      const auto first = hn::BitCast(halves, rounded(row + j));
      const auto second =
          j + kLanes < block.columns ? hn::BitCast(halves, rounded(row + j + kLanes)) : first;
      store(hn::BitCast(Tag(), hn::ConcatOdd(halves, second, first)),
            pairs + r * block.stride + j / 2);
    }
  }
}

void down(const attention::Scores block) {
  const Words d;
  for (int64_t r = 0; r < block.rows; r += 2) {
    const float* row = block.data + r * block.stride;
    const bool is_alone = r + 1 == block.rows;
    const float* next = is_alone ? row : row + block.stride;
    const auto upper = hn::Set(d, is_alone ? 0 : 0xFFFF0000);
    for (int64_t j = 0; j < block.columns; j += kLanes) {
      const auto pair = hn::OrAnd(hn::ShiftRight<16>(rounded(row + j)), rounded(next + j), upper);
      store(hn::BitCast(Tag(), pair), block.data + r / 2 * block.stride + j);
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::narrowing
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels::attention {

void pair_columns(const Scores& block, float* pairs) {
  ORTBRIDGE_DISPATCH(narrowing::along)(block, pairs);
}

void pair_rows(const Scores& block) { ORTBRIDGE_DISPATCH(narrowing::down)(block); }

}  // namespace ortbridge::kernels::attention
#endif
