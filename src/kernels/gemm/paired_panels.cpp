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

void pack(const MatrixOf<uint16_t> source, int64_t rows, int64_t columns, float* target) {
  // A few rows at a time, so that both the reads and the writes run along cache lines in order.
  constexpr int64_t kRows = 8;
  const int64_t depth = ceil_div(rows, 2), stride = source.row_stride;
  for (int64_t first = 0; first < rows; first += kRows) {
    const int64_t count = std::min(kRows, rows - first);
    for (int64_t j = 0; j < round_up(columns, kPanelWidth); j += kLanes) {
      const uint16_t* from = source.data + first * stride + std::min(j, columns);
      float* to = target + (j / kPanelWidth * depth + first / 2) * kPanelWidth + j % kPanelWidth;
      const auto write = [&](int64_t k, Vector low, Vector high) HWY_ATTR {
        const auto lower = hn::ShiftRight<16>(hn::BitCast(Words(), low));
        store(hn::Or(hn::BitCast(Tag(), lower), high), to + k / 2 * kPanelWidth);
      };
      if (count == kRows && j + kLanes <= columns) {
#pragma GCC unroll 4
        for (int64_t k = 0; k < kRows; k += 2)
          write(k, load(from + k * stride), load(from + (k + 1) * stride));
        continue;
      }
      const auto part = [&](int64_t k) HWY_ATTR {
        return k < count && j < columns ? load(from + k * stride, columns - j) : splat(0);
      };
      for (int64_t k = 0; k < count; k += 2) write(k, part(k), part(k + 1));
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::paired_panels
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

Panels pack_paired_rows(const MatrixOf<uint16_t>& source, int64_t rows, int64_t columns,
                        float* target) {
  ORTBRIDGE_DISPATCH(paired_panels::pack)(source, rows, columns, target);
  return packed_panels(target, ceil_div(rows, 2));
}

}  // namespace ortbridge::kernels
#endif
