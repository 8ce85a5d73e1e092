// Chooses among the SIMD targets at run time. A kernel's file starts:
//
//   #include "kernels/core/simd.h"
//   #undef HWY_TARGET_INCLUDE
//   #define HWY_TARGET_INCLUDE "kernels/norm/softmax_rows.cpp"
//   #include <hwy/foreach_target.h>
//   #include <hwy/highway.h>
//
// and calls its per-target code as ORTBRIDGE_DISPATCH(function)(arguments). Highway's own dispatch
// would need its shared library beside ours; this needs only the headers.
#pragma once

#include <string_view>
#include <vector>

#include "schema/processor.h"

#ifdef __x86_64__
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2))
#define ORTBRIDGE_DISPATCH(function)                                                            \
  (::ortbridge::kernels::simd_target() == ::ortbridge::kernels::Simd::avx512 ? N_AVX3::function \
   : ::ortbridge::kernels::simd_target() == ::ortbridge::kernels::Simd::avx2                    \
       ? N_AVX2::function                                                                       \
       : HWY_STATIC_DISPATCH(function))
#else
#define HWY_COMPILE_ONLY_STATIC
#define ORTBRIDGE_DISPATCH(function) HWY_STATIC_DISPATCH(function)
#endif

namespace ortbridge::kernels {

// `baseline` is SSE2 on x86-64 and NEON on Arm.
enum class Simd { baseline, avx2, avx512 };

// The targets that this processor runs, the best last.
std::vector<Simd> supported_simd_targets();
// The best one, unless set_simd_target chose another.
Simd simd_target();
// For tests. No kernel may be running.
void set_simd_target(Simd target);
std::string_view name_of(Simd target);

// An extension is written in assembly, as another target would mean another copy of every kernel.
bool has_extension(Extension extension);
// For tests. No kernel may be running.
void set_extension(Extension extension, bool present);

}  // namespace ortbridge::kernels
