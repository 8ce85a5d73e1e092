// int8 weights with no scale, for float32 arithmetic, in the panels of tile.h. A model that was
// quantized elsewhere, in its weights alone, scales the result itself.
#include "kernels/core/simd.h"
#include "kernels/gemm/formats/format.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/formats/plain_int8.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/gemm/formats/readers-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace readers;

struct Int8 {
  using Stored = int8_t;
  static HWY_INLINE Vector widen(hn::Vec<hn::Rebind<Stored, Tag>> stored) {
    return hn::ConvertTo(Tag(), hn::PromoteTo(hn::RebindToSigned<Tag>(), stored));
  }
};

constexpr Readers kReaders = kNarrow<Int8>;

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

const Readers* readers() { return &ORTBRIDGE_DISPATCH(kReaders); }

const RegisterFormat<PanelFormat<readers>> kPlainInt8("plain_int8");

}  // namespace

}  // namespace ortbridge::kernels
#endif
