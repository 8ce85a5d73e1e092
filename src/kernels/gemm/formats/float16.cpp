// float16 weights for float32 arithmetic, in the panels of tile.h.
#include "kernels/core/simd.h"
#include "kernels/gemm/formats/format.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/formats/float16.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/gemm/formats/readers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace readers;

struct Float16 {
  using Stored = uint16_t;
  static HWY_INLINE Vector widen(hn::Vec<hn::Rebind<Stored, Tag>> bits) {
    const Vector value = hn::PromoteTo(Tag(), hn::BitCast(hn::Rebind<hwy::float16_t, Tag>(), bits));
    if constexpr (HWY_TARGET != HWY_SSE2) return value;
    // Highway converts by arithmetic there, and takes an infinity or a NaN for a large number.
    const auto is_large = hn::Ge(hn::Abs(value), hn::Set(Tag(), 65536));
    return hn::IfThenElse(is_large, hn::Or(value, hn::Inf(Tag())), value);
  }
};

constexpr Readers kReaders = kNarrow<Float16>;

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

const Readers* readers() { return &ORTBRIDGE_DISPATCH(kReaders); }

const RegisterFormat<PanelFormat<readers>> kFloat16("float16");

}  // namespace

}  // namespace ortbridge::kernels
#endif
