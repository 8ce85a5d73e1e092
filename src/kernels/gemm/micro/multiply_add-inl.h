// The one instruction of a product, for float32 and for bfloat16. Include after <hwy/highway.h>.

#if defined(ORTBRIDGE_MULTIPLY_ADD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_MULTIPLY_ADD_INL_H
#undef ORTBRIDGE_MULTIPLY_ADD_INL_H
#else
#define ORTBRIDGE_MULTIPLY_ADD_INL_H
#endif

#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

// Whether this target has code for TileMatmul::pairs.
inline constexpr bool kHasPairs = HWY_ARCH_ARM_A64 || (HWY_ARCH_X86 && HWY_TARGET == HWY_AVX3);

// sum + a * b, where with `Pairs` each lane of a and b holds two bfloat16, whose products are
// added.
template <bool Pairs, class V>
HWY_INLINE V multiply_add(V a, V b, V sum) {
#if HWY_ARCH_ARM_A64
  // The same two reasons hold as below.
  if constexpr (Pairs) {
    asm(".arch armv8.2-a+dotprod+i8mm+bf16\n\tbfdot %0.4s, %1.8h, %2.8h"
        : "+w"(sum.raw)
        : "w"(a.raw), "w"(b.raw));
  } else {
    asm("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum.raw) : "w"(a.raw), "w"(b.raw));
  }
  return sum;
#else
  if constexpr (Pairs) {
    // An intrinsic would need a fourth target, and so a fourth copy of every kernel.
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  } else if constexpr (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) {
    // Left to choose the form, GCC overwrites a factor, and then moves or spills the sums.
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  } else {
    return hwy::HWY_NAMESPACE::MulAdd(a, b, sum);
  }
#endif
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
