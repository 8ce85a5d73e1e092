#include "kernels/image/convolution/filter.h"

#include "kernels/core/simd.h"
#include "kernels/gemm/pairs.h"
#include "kernels/image/convolution/worker_buffers.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/convolution/filter.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;

HWY_INLINE auto load_quad(const float* from) { return hn::LoadU(hn::Full128<float>(), from); }
HWY_INLINE auto load_quad(const uint16_t* from) {
  const auto words =
      hn::PromoteTo(hn::Full128<uint32_t>(), hn::LoadU(hn::Full64<uint16_t>(), from));
  return hn::BitCast(hn::Full128<float>(), words);
}

template <int Block = kLanes / 4 - 1, class T>
HWY_INLINE Vector every_fourth_row(const T* base, const int64_t* rows) {
  const auto quad = load_quad(base + rows[4 * Block]);
  if constexpr (Block == 0) {
    return hn::ResizeBitCast(Tag(), quad);
  } else {
    return hn::InsertBlock<Block>(every_fourth_row<Block - 1>(base, rows), quad);
  }
}

// Lane l of out[i] is base[rows[l] + i].
template <class T>
HWY_INLINE void load_four_columns(const T* base, const int64_t* rows, Vector (&out)[4]) {
  const Tag d;
  const Vector a = every_fourth_row(base, rows);
  const Vector b = every_fourth_row(base, rows + 1);
  const Vector c = every_fourth_row(base, rows + 2);
  const Vector e = every_fourth_row(base, rows + 3);
  const Vector low[2] = {hn::InterleaveLower(d, a, c), hn::InterleaveLower(d, b, e)};
  const Vector high[2] = {hn::InterleaveUpper(d, a, c), hn::InterleaveUpper(d, b, e)};
  out[0] = hn::InterleaveLower(d, low[0], low[1]);
  out[1] = hn::InterleaveUpper(d, low[0], low[1]);
  out[2] = hn::InterleaveLower(d, high[0], high[1]);
  out[3] = hn::InterleaveUpper(d, high[0], high[1]);
  if constexpr (std::is_same_v<T, uint16_t>) {
#pragma GCC unroll 4
    for (Vector& one : out) one = hn::BitCast(d, hn::ShiftLeft<16>(hn::BitCast(Words(), one)));
  }
}

// One panel of a filter with four or more adjacent taps. Columns past `columns` repeat the last.
template <class T>
void pack_taps_of(const Filter& filter, const T* source, int64_t columns, int64_t channels,
                  float* target) {
  const int64_t taps = filter.taps;
  const int64_t tap_stride = channels * kPanelWidth;
  for (int64_t lane = 0; lane < kPanelWidth; lane += kLanes) {
    int64_t rows[kLanes];
    for (int64_t l = 0; l < kLanes; ++l)
      rows[l] = std::min(lane + l, columns - 1) * filter.column_stride;
    for (int64_t channel = 0; channel < channels; ++channel) {
      for (int64_t next = 0; next < taps; next += 4) {
        const int64_t tap = std::min(next, taps - 4);
        Vector four[4];
        load_four_columns(source + channel * filter.depth_stride + tap, rows, four);
        float* to = target + tap * tap_stride + channel * kPanelWidth + lane;
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) store(four[i], to + i * tap_stride);
      }
    }
  }
}

}  // namespace

// `offset` is that of the panel's first weight.
void pack_taps(const Filter& filter, int64_t offset, int64_t columns, int64_t channels,
               float* target) {
  if (filter.halves) return pack_taps_of(filter, filter.halves + offset, columns, channels, target);
  pack_taps_of(filter, filter.data + offset, columns, channels, target);
}

// Rows of one panel, which hold bfloat16 values, to rows of pairs. An odd row is paired with zeros.
void join_rows(const float* rows, int64_t count, float* pairs) {
  for (int64_t row = 0; row < count; row += 2, rows += 2 * kPanelWidth, pairs += kPanelWidth) {
    for (int64_t lane = 0; lane < kPanelWidth; lane += kLanes) {
      const auto low = hn::ShiftRight<16>(hn::BitCast(Words(), load(rows + lane)));
      const Vector high = row + 1 < count ? load(rows + kPanelWidth + lane) : splat(0);
      store(hn::Or(hn::BitCast(Tag(), low), high), pairs + lane);
    }
  }
}

// The reverse, for some of the rows.
void split_rows(const float* pairs, Range rows, float* target) {
  for (int64_t row = rows.first; row < rows.end(); ++row, target += kPanelWidth) {
    for (int64_t lane = 0; lane < kPanelWidth; lane += kLanes) {
      const auto both = hn::BitCast(Words(), load(pairs + row / 2 * kPanelWidth + lane));
      const auto one =
          row % 2 == 0 ? hn::ShiftLeft<16>(both) : hn::And(both, hn::Set(Words(), 0xFFFF0000));
      store(hn::BitCast(Tag(), one), target + lane);
    }
  }
}

void unpack_sums(const FilterSums& sums, int64_t columns, int64_t channels, int64_t taps,
                 float* target, int64_t stride, bool rounded) {
  const int64_t length = channels * taps;
  for (int64_t panel = 0; panel < columns; panel += kPanelWidth) {
    const int64_t end = std::min(columns, panel + kPanelWidth);
    int64_t tap = 0;
    int64_t channel = 0;
    for (int64_t first = 0; first < length; first += kLanes) {
      int64_t rows[kLanes];
      for (int64_t& row : rows) {
        row = channel < channels ? tap * sums.tap_stride + channel * sums.channel_stride : 0;
        if (++tap == taps) tap = 0, ++channel;
      }
      for (int64_t column = panel; column < end; column += 4) {
        Vector four[4];
        load_four_columns(sums.data + column, rows, four);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          if (rounded) four[i] = round_to_bfloat16(four[i]);
          if (column + i < end)
            store(four[i], target + (column + i) * stride + first, length - first);
        }
      }
    }
  }
}

void add_arrays(float* first, int64_t size, int64_t parts, int64_t stride) {
  for (int64_t part = 1; part < parts; ++part) {
    for (int64_t i = 0; i < size; i += kLanes)
      store(hn::Add(load(first + i), load(first + part * stride + i)), first + i);
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

Filter Filter::as_pairs() const {
  return {reinterpret_cast<const float*>(halves), groups, columns, ceil_div(depth, 2), taps, true};
}

FilterBlock Filter::block(int64_t group, Range some, Range channels, float* buffer) const {
  if (packed && !halves) {
    return {data + group * block_size(columns, depth) + some.first * depth * taps +
                channels.first * kPanelWidth,
            depth * kPanelWidth, depth * taps * kPanelWidth};
  }
  const FilterBlock result{buffer, channels.count * kPanelWidth,
                           channels.count * taps * kPanelWidth};
  for (int64_t index = 0; index * kPanelWidth < some.count; ++index) {
    const Range panel = some.piece(index, kPanelWidth);
    const int64_t offset =
        group * group_stride + panel.first * column_stride + channels.first * depth_stride;
    float* target = buffer + index * result.panel_stride;
    if (tap_stride == 1 && taps >= 4) {
      ORTBRIDGE_DISPATCH(pack_taps)(*this, offset, panel.count, channels.count, target);
      continue;
    }
    for (int64_t tap = 0; tap < taps; ++tap, target += result.tap_stride) {
      const int64_t at = offset + tap * tap_stride;
      if (packed) {
        const FilterBlock pairs = as_pairs().block(group, panel, {}, nullptr);
        ORTBRIDGE_DISPATCH(split_rows)(pairs.data + tap * pairs.tap_stride, channels, target);
      } else if (halves) {
        if (panel.count < kPanelWidth) std::fill_n(target, result.tap_stride, 0.0F);
        widen_window(channels.count, panel.count,
                     rectangle_at(halves + at, depth_stride, column_stride),
                     rectangle_at(target, kPanelWidth));
      } else {
        pack_panels({data + at, depth_stride, column_stride}, channels.count, panel.count, target);
      }
    }
  }
  return result;
}

Upcoming Filter::memory(int64_t group, Range some, Range channels) const {
  if (packed && halves)
    return as_pairs().memory(group, some, {channels.first / 2, channels.count / 2});
  if (packed) {
    return {block(group, some, channels, nullptr).data, ceil_div(some.count, kPanelWidth) * taps,
            channels.count * kPanelWidth, depth * kPanelWidth};
  }
  const int64_t offset =
      group * group_stride + some.first * column_stride + channels.first * depth_stride;
  const float* first = halves ? reinterpret_cast<const float*>(halves + offset) : data + offset;
  const int64_t per_float = halves ? 2 : 1;
  if (depth_stride == taps)
    return {first, some.count, channels.count * taps / per_float, column_stride / per_float};
  if (column_stride == taps)
    return {first, channels.count, some.count * taps / per_float, depth_stride / per_float};
  return {};
}

Filter Filter::pack(Context& context, float* target) const {
  if (packed && !halves) return *this;
  const int64_t panels = ceil_div(columns, kPanelWidth);
  const int64_t panel_size = block_size(kPanelWidth, depth);
  if (target == nullptr) target = context.scratch<float>(groups * panels * panel_size);
  context.parallel_ranges(groups * panels, panel_size, [&](int64_t begin, int64_t end, int) {
    for (int64_t i = begin; i < end; ++i) {
      block(i / panels, Range{0, columns}.piece(i % panels, kPanelWidth), {0, depth},
            target + i * panel_size);
    }
  });
  return {target, groups, columns, depth, taps, true};
}

Filter Filter::pack_pairs(Context& context, float* target) const {
  if (packed) return as_pairs();
  const int64_t panels = ceil_div(columns, kPanelWidth);
  const int64_t pairs = ceil_div(depth, 2);
  const int64_t panel_size = block_size(kPanelWidth, pairs);
  if (target == nullptr) target = context.scratch<float>(groups * panels * panel_size);
  const WorkerBuffers floats(context, block_size(kPanelWidth, depth));
  context.parallel_ranges(groups * panels, panel_size, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t i = begin; i < end; ++i) {
      const FilterBlock wide = block(i / panels, Range{0, columns}.piece(i % panels, kPanelWidth),
                                     {0, depth}, floats[worker]);
      for (int64_t tap = 0; tap < taps; ++tap) {
        ORTBRIDGE_DISPATCH(join_rows)(wide.data + tap * wide.tap_stride, depth,
                                      target + i * panel_size + tap * pairs * kPanelWidth);
      }
    }
  });
  return {target, groups, columns, pairs, taps, true};
}

void FilterGradient::write(const FilterSums& sums, Range columns, Range channels) const {
  const auto unpack = ORTBRIDGE_DISPATCH(unpack_sums);
  const int64_t stride = depth * taps;
  float* first = data + columns.first * stride;
  if (!channels_last)
    return unpack(sums, columns.count, channels.count, taps, first + channels.first * taps, stride,
                  rounded);
  for (int64_t tap = 0; tap < taps; ++tap) {
    unpack({sums.data + tap * sums.tap_stride, 0, sums.channel_stride}, columns.count,
           channels.count, 1, first + tap * depth + channels.first, stride, rounded);
  }
}

Upcoming FilterGradient::memory(Range columns, Range channels) const {
  const float* first = data + columns.first * depth * taps;
  if (channels_last) return {first + channels.first, columns.count * taps, channels.count, depth};
  return {first + channels.first * taps, columns.count, channels.count * taps, depth * taps};
}

void add_parts(float* first, int64_t size, int64_t parts, int64_t stride) {
  ORTBRIDGE_DISPATCH(add_arrays)(first, size, parts, stride);
}

}  // namespace ortbridge::kernels
#endif
