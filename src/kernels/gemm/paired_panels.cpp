// pack_paired_rows: bfloat16 rows become panels of pairs down their columns.
#include "kernels/core/simd.h"
#include "kernels/gemm/pairs.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/paired_panels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::paired_panels {

using namespace lanes;

void pack(const Matrix source, int64_t rows, int64_t columns, float* target) {
  const int64_t depth = ceil_div(rows, 2);
  for (int64_t k = 0; k < depth; ++k) {
    const auto* low = reinterpret_cast<const uint16_t*>(source.from(2 * k, 0).data);
    const uint16_t* high = low + 2 * source.row_stride;
    for (int64_t j = 0; j < round_up(columns, kPanelWidth); j += kLanes) {
      const auto part = [&](const uint16_t* row) HWY_ATTR {
        return hn::BitCast(Words(), j < columns ? load(row + j, columns - j) : splat(0));
      };
      auto pair = hn::ShiftRight<16>(part(low));
      if (2 * k + 1 < rows) pair = hn::Or(pair, part(high));
      store(hn::BitCast(Tag(), pair),
            target + (j / kPanelWidth * depth + k) * kPanelWidth + j % kPanelWidth);
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::paired_panels
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

Panels pack_paired_rows(const Matrix& source, int64_t rows, int64_t columns, float* target) {
  ORTBRIDGE_DISPATCH(paired_panels::pack)(source, rows, columns, target);
  return packed_panels(target, ceil_div(rows, 2));
}

}  // namespace ortbridge::kernels
#endif
