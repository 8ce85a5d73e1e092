// Vectors that run along the channels of one pixel.
#if defined(ORTBRIDGE_IMAGE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_IMAGE_LANES_INL_H
#undef ORTBRIDGE_IMAGE_LANES_INL_H
#else
#define ORTBRIDGE_IMAGE_LANES_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::lanes {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Tag>;
inline constexpr int64_t kLanes = hn::MaxLanes(Tag());

HWY_INLINE Vector splat(float value) { return hn::Set(Tag(), value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Tag(), from); }
HWY_INLINE void store(Vector value, float* to) { hn::StoreU(value, Tag(), to); }

// NaN passes through.
HWY_INLINE Vector clamp(Vector value, float low, float high) {
#if HWY_ARCH_X86
  // These instructions give their second operand if either is NaN.
  return hn::Min(splat(high), hn::Max(splat(low), value));
#else
  value = hn::IfThenElse(hn::Lt(value, splat(low)), splat(low), value);
  return hn::IfThenElse(hn::Gt(value, splat(high)), splat(high), value);
#endif
}

// The first `count` lanes, or all if there are more. Without masks that is long, so out of line.
#if HWY_TARGET == HWY_AVX3
HWY_INLINE Vector load(const float* from, int64_t count) {
  return count >= kLanes ? load(from) : hn::MaskedLoad(hn::FirstN(Tag(), count), Tag(), from);
}
HWY_INLINE void store(Vector value, float* to, int64_t count) {
  if (count >= kLanes) return store(value, to);
  hn::BlendedStore(value, hn::FirstN(Tag(), count), Tag(), to);
}
#else
HWY_NOINLINE inline Vector load_few(const float* from, int64_t count) {
  return hn::LoadN(Tag(), from, count);
}
HWY_NOINLINE inline void store_few(Vector value, float* to, int64_t count) {
  hn::StoreN(value, Tag(), to, count);
}
HWY_INLINE Vector load(const float* from, int64_t count) {
  return HWY_LIKELY(count >= kLanes) ? load(from) : load_few(from, count);
}
HWY_INLINE void store(Vector value, float* to, int64_t count) {
  HWY_LIKELY(count >= kLanes) ? store(value, to) : store_few(value, to, count);
}
#endif

// These widen bfloat16.
using Halves = hn::Rebind<uint16_t, Tag>;
using Words = hn::RebindToUnsigned<Tag>;
HWY_INLINE Vector widen(hn::Vec<Halves> halves) {
  return hn::BitCast(Tag(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), halves)));
}
HWY_INLINE Vector load(const uint16_t* from) { return widen(hn::LoadU(Halves(), from)); }
HWY_NOINLINE inline Vector load_few(const uint16_t* from, int64_t count) {
  return widen(hn::LoadN(Halves(), from, count));
}
HWY_INLINE Vector load(const uint16_t* from, int64_t count) {
  return HWY_LIKELY(count >= kLanes) ? load(from) : load_few(from, count);
}

// To the nearest bfloat16, which is then the upper half of each lane.
HWY_INLINE Vector round_to_bfloat16(Vector value) {
  const Words d;
  const auto bits = hn::BitCast(d, value);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(d, 1));
  const auto rounded =
      hn::IfThenElse(hn::RebindMask(d, hn::IsNaN(value)), hn::Or(bits, hn::Set(d, 0x400000)),
                     hn::Add(hn::Add(bits, hn::Set(d, 0x7FFF)), odd));
  return hn::BitCast(Tag(), hn::And(rounded, hn::Set(d, 0xFFFF0000)));
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::lanes
HWY_AFTER_NAMESPACE();

#endif
