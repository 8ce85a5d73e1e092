#include "kernels/core/simd.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace ortbridge::kernels {
namespace {

bool& presence_of(Extension extension) {
  static auto present = [] {
    std::array<bool, static_cast<size_t>(Extension::count)> all{};
    for (size_t i = 0; i < all.size(); ++i) all[i] = processor_has(static_cast<Extension>(i));
    return all;
  }();
  return present[static_cast<size_t>(extension)];
}

// For benchmarks, which hold the peers to AVX2 by such variables too.
Simd best_allowed_target() {
  const char* hold = std::getenv("ORTBRIDGE_AVX2");
  const bool is_held = hold != nullptr && std::string_view(hold) == "1";
  return std::min(supported_simd_targets().back(), is_held ? Simd::avx2 : Simd::avx512);
}

Simd& current_target() {
  static Simd target = best_allowed_target();
  return target;
}

}  // namespace

std::vector<Simd> supported_simd_targets() {
  std::vector<Simd> targets{Simd::baseline};
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") ||
      !__builtin_cpu_supports("bmi2") || !__builtin_cpu_supports("f16c")) {
    return targets;
  }
  targets.push_back(Simd::avx2);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512cd")) {
    targets.push_back(Simd::avx512);
  }
#endif
  return targets;
}

Simd simd_target() { return current_target(); }

void set_simd_target(Simd target) { current_target() = target; }

bool has_extension(Extension extension) { return presence_of(extension); }

void set_extension(Extension extension, bool present) { presence_of(extension) = present; }

std::string_view name_of(Simd target) {
  switch (target) {
    case Simd::avx512:
      return "AVX-512";
    case Simd::avx2:
      return "AVX2";
    default:
#ifdef __x86_64__
      return "SSE2";
#else
      return "NEON";
#endif
  }
}

}  // namespace ortbridge::kernels
