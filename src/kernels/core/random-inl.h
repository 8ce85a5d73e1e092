// The generator of schema/random.h, a vector at a time. Include after <hwy/highway.h>.

#if defined(ORTBRIDGE_RANDOM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_RANDOM_INL_H
#undef ORTBRIDGE_RANDOM_INL_H
#else
#define ORTBRIDGE_RANDOM_INL_H
#endif

#include <hwy/highway.h>

#include "schema/random.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

// Lane i is stream.bits(first + i * step). `du` is a tag of uint32_t.
template <class DU>
HWY_INLINE auto random_bits(DU du, random::Stream stream, int64_t first, int64_t step = 1) {
  namespace hn = hwy::HWY_NAMESPACE;
  const auto lanes = static_cast<int64_t>(hn::Lanes(du));
  auto key = hn::Set(du, stream.key_at(first));
  if (HWY_UNLIKELY((first ^ (first + (lanes - 1) * step)) >> 32)) {
    uint32_t keys[hn::MaxLanes(DU())];
    for (int64_t i = 0; i < lanes; ++i) keys[i] = stream.key_at(first + i * step);
    key = hn::LoadU(du, keys);
  }
  const auto steps =
      hn::Mul(hn::Iota(du, 0), hn::Set(du, static_cast<uint32_t>(step) * random::kIndexStep));
  auto x = hn::Add(steps, hn::Set(du, stream.counter_at(first)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(du, random::kFirstMultiplier));
  x = hn::Mul(hn::Xor3(x, hn::ShiftRight<15>(x), key), hn::Set(du, random::kSecondMultiplier));
  return hn::Xor(x, hn::ShiftRight<15>(x));
}

// Lane i is stream.uniform(first + i * step). `d` is a tag of float.
template <class D>
HWY_INLINE auto random_uniform(D d, random::Stream stream, int64_t first, int64_t step = 1) {
  namespace hn = hwy::HWY_NAMESPACE;
  const auto bits = hn::ShiftRight<8>(random_bits(hn::RebindToUnsigned<D>(), stream, first, step));
  return hn::Mul(hn::ConvertTo(d, hn::BitCast(hn::RebindToSigned<D>(), bits)),
                 hn::Set(d, 0x1p-24f));
}

// The lanes that dropout keeps: stream.uniform(first + i * step) >= p, for p in [0, 1].
template <class D>
HWY_INLINE auto dropout_keeps(D d, random::Stream stream, float p, int64_t first,
                              int64_t step = 1) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::RebindToSigned<D> di;
  const auto bits = hn::ShiftRight<8>(random_bits(hn::RebindToUnsigned<D>(), stream, first, step));
  return hn::Ge(hn::ConvertTo(d, hn::BitCast(di, bits)), hn::Set(d, p * 0x1p24f));
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
