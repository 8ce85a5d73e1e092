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

}  // namespace ortbridge::kernels::HWY_NAMESPACE::lanes
HWY_AFTER_NAMESPACE();

#endif
