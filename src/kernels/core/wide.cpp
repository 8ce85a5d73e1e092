#include "kernels/core/wide.h"

#include <hwy/base.h>

#include "kernels/core/operator.h"

namespace ortbridge::kernels {
namespace {

template <class Wide, class Visit>
void with_element_type(DType dtype, const Visit& visit) {
  if constexpr (std::is_same_v<Wide, double>) {
    if (dtype == DType::float32) return visit(float{});
    if (dtype == DType::float64) return visit(double{});
  } else {
    if (dtype == DType::int64) return visit(int64_t{});
    if (dtype == DType::int32) return visit(int32_t{});
    if (dtype == DType::int16) return visit(int16_t{});
    if (dtype == DType::int8) return visit(int8_t{});
    if (dtype == DType::uint8) return visit(uint8_t{});
  }
  fail("there is no kernel for ", dtype);
}

}  // namespace

template <class Wide>
void widen(const Tensor& from, int64_t offset, int64_t step, int64_t count, Wide* to) {
  if (is_half(from.dtype)) {
    for (int64_t i = 0; i < count; ++i) {
      const uint16_t bits = from.as<uint16_t>()[offset + i * step];
      to[i] = from.dtype == DType::float16
                  ? hwy::F32FromF16(hwy::BitCastScalar<hwy::float16_t>(bits))
                  : hwy::F32FromBF16(hwy::BitCastScalar<hwy::bfloat16_t>(bits));
    }
    return;
  }
  if (from.dtype == DType::boolean) {
    // Any byte but 0 is true.
    for (int64_t i = 0; i < count; ++i) to[i] = from.as<uint8_t>()[offset + i * step] != 0;
    return;
  }
  with_element_type<Wide>(from.dtype, [&]<class T>(T) {
    const T* source = from.as<T>() + offset;
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): int8 is a number here.
    for (int64_t i = 0; i < count; ++i) to[i] = source[i * step];
  });
}

template <class Wide>
void narrow(const Wide* from, int64_t count, const Tensor& to, int64_t offset, int64_t step) {
  if (to.dtype == DType::boolean) {
    for (int64_t i = 0; i < count; ++i) to.as<uint8_t>()[offset + i * step] = from[i] != 0;
    return;
  }
  with_element_type<Wide>(to.dtype, [&]<class T>(T) {
    T* target = to.as<T>() + offset;
    for (int64_t i = 0; i < count; ++i) target[i * step] = static_cast<T>(from[i]);
  });
}

template void widen(const Tensor&, int64_t, int64_t, int64_t, double*);
template void widen(const Tensor&, int64_t, int64_t, int64_t, int64_t*);
template void narrow(const double*, int64_t, const Tensor&, int64_t, int64_t);
template void narrow(const int64_t*, int64_t, const Tensor&, int64_t, int64_t);

}  // namespace ortbridge::kernels
