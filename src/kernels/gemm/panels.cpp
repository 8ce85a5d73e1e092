// pack_panels: copies a matrix into the layout that the tile product reads fastest.
#include <algorithm>

#include "kernels/core/simd.h"
#include "kernels/gemm/tile.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/panels.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kPanelWidth>;
using Vector = hn::Vec<Tag>;
constexpr int kLanes = hn::MaxLanes(Tag());

// Four floats from each of kLanes / 4 places. Inserting from memory spares the shuffle unit.
template <int Block = kLanes / 4 - 1>
HWY_INLINE Vector load_blocks(const float* source, int64_t stride) {
  const auto block = hn::LoadU(hn::Full128<float>(), source + Block * stride);
  if constexpr (Block == 0) {
    return hn::ResizeBitCast(Tag(), block);
  } else {
    return hn::InsertBlock<Block>(load_blocks<Block - 1>(source, stride), block);
  }
}

// Writes kLanes rows of a panel from kLanes columns that lie `stride` apart.
HWY_INLINE void transpose_square(const float* source, int64_t stride, float* target) {
  const Tag d;
  const hn::Repartition<uint64_t, Tag> pairs;
  Vector in[kLanes / 4][4];
  // Each cache line is finished before the next: lines a power of two apart evict each other.
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
#pragma GCC unroll 4
    for (int q = 0; q < kLanes / 4; ++q)
      in[q][i] = load_blocks(source + i * stride + 4 * q, 4 * stride);
  }
#pragma GCC unroll 4
  for (int q = 0; q < kLanes / 4; ++q) {
    const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(d, in[q][0], in[q][1]));
    const auto low23 = hn::BitCast(pairs, hn::InterleaveLower(d, in[q][2], in[q][3]));
    const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(d, in[q][0], in[q][1]));
    const auto high23 = hn::BitCast(pairs, hn::InterleaveUpper(d, in[q][2], in[q][3]));
    float* rows = target + 4 * q * kPanelWidth;
    hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, low01, low23)), d, rows);
    hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, low01, low23)), d, rows + kPanelWidth);
    hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, high01, high23)), d,
               rows + 2 * kPanelWidth);
    hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, high01, high23)), d,
               rows + 3 * kPanelWidth);
  }
}

void gather_panel(const Matrix& source, int64_t depth, int64_t columns, float* target) {
  std::fill_n(target, depth * kPanelWidth, 0.0F);
  for (int64_t j = 0; j < columns; ++j) {
    for (int64_t k = 0; k < depth; ++k) target[k * kPanelWidth + j] = *source.from(k, j).data;
  }
}

void transpose_panel(const Matrix& source, int64_t depth, float* target) {
  for (int64_t next = 0; next < depth; next += kLanes) {
    const int64_t k = std::min(next, depth - kLanes);  // The last square overlaps the one before.
    for (int64_t j = 0; j < kPanelWidth; j += kLanes) {
      transpose_square(source.data + j * source.column_stride + k, source.column_stride,
                       target + k * kPanelWidth + j);
    }
  }
}

void copy_rows(const Matrix& source, int64_t depth, int64_t columns, float* target) {
  // A few rows at a time, so that both the reads and the writes run along cache lines in order.
  constexpr int64_t kRows = 8;
  const Tag d;
  const int64_t stride = source.row_stride;
  for (int64_t first = 0; first < depth; first += kRows) {
    const int64_t rows = std::min(kRows, depth - first);
    for (int64_t j = 0; j < round_up(columns, kPanelWidth); j += kLanes) {
      const float* from = source.data + first * stride + std::min(j, columns);
      float* to = target + (j / kPanelWidth * depth + first) * kPanelWidth + j % kPanelWidth;
      if (j + kLanes <= columns) {
        for (int64_t k = 0; k < rows; ++k)
          hn::StoreU(hn::LoadU(d, from + k * stride), d, to + k * kPanelWidth);
      } else {
        const size_t count = std::max<int64_t>(columns - j, 0);
        for (int64_t k = 0; k < rows; ++k)
          hn::StoreU(hn::LoadN(d, from + k * stride, count), d, to + k * kPanelWidth);
      }
    }
  }
}

}  // namespace

void write_panels(const Matrix& source, int64_t depth, int64_t columns, float* target) {
  if (source.column_stride == 1) return copy_rows(source, depth, columns, target);
  for (int64_t j = 0; j < columns; j += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, columns - j);
    if (source.row_stride == 1 && width == kPanelWidth && depth >= kLanes) {
      transpose_panel(source.from(0, j), depth, target + j * depth);
    } else {
      gather_panel(source.from(0, j), depth, width, target + j * depth);
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

Panels pack_panels(const Matrix& source, int64_t depth, int64_t columns, float* target) {
  ORTBRIDGE_DISPATCH(write_panels)(source, depth, columns, target);
  return packed_panels(target, depth);
}

}  // namespace ortbridge::kernels
#endif
