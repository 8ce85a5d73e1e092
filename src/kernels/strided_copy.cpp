#include "kernels/strided_copy.h"

#include <cstring>

namespace ortbridge::kernels {
namespace {

template <class T>
void copy_rows(Context& context, const Tensor& from, const Tensor& to) {
  if (from.rank() == 0) {
    *to.as<T>() = *from.as<T>();
    return;
  }
  const int64_t length = from.shape[-1];
  context.parallel_ranges(from.numel() / length, length, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const T* source = from.as<T>();
      T* target = to.as<T>();
      int64_t rest = row;
      for (int d = from.rank() - 2; d >= 0; --d) {
        source += rest % from.shape[d] * from.strides[d];
        target += rest % from.shape[d] * to.strides[d];
        rest /= from.shape[d];
      }
      for (int64_t i = 0; i < length; ++i)
        target[i * to.strides[-1]] = source[i * from.strides[-1]];
    }
  });
}

}  // namespace

void copy(Context& context, const Tensor& from, const Tensor& to) {
  if (from.numel() == 0) return;
  switch (size_of(from.dtype)) {
    case 1:
      return copy_rows<uint8_t>(context, from, to);
    case 2:
      return copy_rows<uint16_t>(context, from, to);
    case 4:
      return copy_rows<uint32_t>(context, from, to);
    default:
      return copy_rows<uint64_t>(context, from, to);
  }
}

}  // namespace ortbridge::kernels
