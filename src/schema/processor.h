// The instructions that this processor has beyond those of its SIMD target.
#pragma once

#include <cstdint>

#if defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#include <sys/prctl.h>
#endif

namespace ortbridge {

enum class Extension {
  none,
  avx_vnni,
  avx512_vnni,
  avx512_bfloat16,
  arm_dot_product,
  arm_int8_matrices,
  arm_bfloat16,
  // SVE, with longer vectors than NEON's.
  arm_long_vectors,
  count
};

inline bool processor_has(Extension extension) {
#ifdef __x86_64__
  if (extension == Extension::avx_vnni) return __builtin_cpu_supports("avxvnni") != 0;
  if (extension == Extension::avx512_vnni) return __builtin_cpu_supports("avx512vnni") != 0;
  if (extension == Extension::avx512_bfloat16) return __builtin_cpu_supports("avx512bf16") != 0;
#elif defined(__aarch64__) && defined(__APPLE__)
  const auto has = [](const char* name) {
    int32_t value = 0;
    size_t size = sizeof(value);
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
  };
  if (extension == Extension::arm_dot_product) return has("hw.optional.arm.FEAT_DotProd");
  if (extension == Extension::arm_int8_matrices) return has("hw.optional.arm.FEAT_I8MM");
#elif defined(__aarch64__)
  // The bits are written out, as glibc 2.28 has no names for them.
  const auto has = [](int word, int bit) { return (getauxval(word) >> bit & 1) != 0; };
  if (extension == Extension::arm_dot_product) return has(AT_HWCAP, 20);
  if (extension == Extension::arm_int8_matrices) return has(AT_HWCAP2, 13);
  if (extension == Extension::arm_bfloat16) return has(AT_HWCAP2, 14);
  if (extension == Extension::arm_long_vectors) {
    return has(AT_HWCAP, 22) && (prctl(PR_SVE_GET_VL) & PR_SVE_VL_LEN_MASK) > 16;
  }
#endif
  return extension == Extension::none;
}

}  // namespace ortbridge
