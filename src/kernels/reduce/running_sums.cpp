// Each addition waits for the one before it, so a row goes in each lane.
#include "kernels/reduce/running_sums.h"

#include "kernels/core/rectangle.h"
#include "kernels/core/rows.h"
#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/reduce/running_sums.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// `from` has `kRows` rows.
template <int64_t kRows>
void add_up_rows(const Rectangle& from, int64_t length, float* to) {
  constexpr int64_t kTile = 256;
  const hn::CappedTag<double, 8> wide;
  const hn::Rebind<float, decltype(wide)> narrow;
  constexpr int64_t kLanes = hn::MaxLanes(wide);
  hn::Vec<decltype(wide)> sums[kRows / kLanes];
  for (auto& sum : sums) sum = hn::Set(wide, -0.0);
  alignas(64) float tile[kTile * kRows];
  for (int64_t first = 0; first < length; first += kTile) {
    const int64_t count = std::min(kTile, length - first);
    copy_rectangle(count, kRows, sizeof(float),
                   {from.data, from.column_stride, from.row_stride, from.from(0, first).offset},
                   rectangle_at(tile, kRows));
    for (float* at = tile; at < tile + count * kRows;) {
#pragma GCC unroll 8
      for (auto& sum : sums) {
        sum = hn::Add(sum, hn::PromoteTo(wide, hn::Load(narrow, at)));
        hn::Store(hn::DemoteTo(narrow, sum), narrow, at);
        at += kLanes;
      }
    }
    copy_rectangle(kRows, count, sizeof(float), rectangle_at(tile, 1, kRows),
                   rectangle_at(to + first, length));
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void running_sums(Context& context, const Tensor& x, const Tensor& y) {
  constexpr int64_t kRows = 16, kCostOfStep = 4;
  const Walk starts = row_starts(x);
  const int64_t length = x.shape[-1], step = x.strides[-1], across = starts.steps()[0];
  const auto add_up = [&](Walk::Offsets at, int64_t first, int64_t rows) {
    const Rectangle from{x.data, across, step, at[0]};
    float* to = y.as<float>() + first * length;
    int64_t row = 0;
    for (; length >= kRows && row + kRows <= rows; row += kRows)
      ORTBRIDGE_DISPATCH(add_up_rows<kRows>)(from.from(row, 0), length, to + row * length);
    for (; row < rows; ++row) {
      const float* line = x.as<float>() + at[0] + row * across;
      double sum = -0.0;
      for (int64_t i = 0; i < length; ++i)
        to[row * length + i] = static_cast<float>(sum += line[i * step]);
    }
  };
  const int64_t unit = starts.count() >= kRows ? kRows : 1;
  context.parallel_ranges((starts.count() + unit - 1) / unit, kCostOfStep * unit * length,
                          [&](int64_t begin, int64_t end, int) {
                            starts.runs(begin * unit, std::min(end * unit, starts.count()), add_up);
                          });
}

}  // namespace ortbridge::kernels
#endif
