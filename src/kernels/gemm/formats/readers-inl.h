// The Readers of a format whose weights are multiplied as float32. It gives:
//
//   struct Element {
//     using Stored = ...;
//     static Vector widen(Vec<Rebind<Stored, Tag>> stored);
//     // Optional, for panels whose rows do not follow each other: lanes of row k, of four.
//     static Vector load_row(const Stored* four_rows, int k, int64_t lane);
//   };
//
// Include after <hwy/highway.h>.

#if defined(ORTBRIDGE_READERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_READERS_INL_H
#undef ORTBRIDGE_READERS_INL_H
#else
#define ORTBRIDGE_READERS_INL_H
#endif

#include "kernels/gemm/matmul.h"
#include "kernels/gemm/micro/few_rows-inl.h"
#include "kernels/gemm/micro/narrow_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::readers {

namespace hn = hwy::HWY_NAMESPACE;
using few_rows::kLanes;
using few_rows::Source;
using few_rows::Tag;
using few_rows::Vector;

template <class Element>
Source<Element> typed(const Rectangle& b) {
  return {static_cast<const typename Element::Stored*>(b.data) + b.offset, b.row_stride,
          b.column_stride};
}

template <class Element>
void dots(const TileMatmul& tile, const Rectangle& b) {
  few_rows::dot_tiles<Element>(tile, typed<Element>(b));
}

template <class Element>
void rows(const TileMatmul& tile, const Rectangle& b) {
  few_rows::row_tiles<Element>(tile, typed<Element>(b));
}

// A stretch of one panel at a time is widened into the L1 cache, along its contiguous axis.
template <class Element>
void to_panels(const Rectangle& b, int64_t depth, int64_t columns, float* target) {
  constexpr int64_t kStretch = 128;
  HWY_ALIGN float wide[kStretch * kPanelWidth];
  const bool by_rows = b.row_stride != 1;
  const Matrix staged = by_rows ? Matrix{wide, kPanelWidth, 1} : Matrix{wide, 1, kStretch};
  for (int64_t j = 0; j < columns; j += kPanelWidth) {
    const int64_t width = std::min(kPanelWidth, columns - j);
    for (int64_t k = 0; k < depth; k += kStretch) {
      const int64_t height = std::min(kStretch, depth - k);
      const Source<Element> part = typed<Element>(b).from(k, j);
      const Source<Element> runs = by_rows ? part : part.transposed();
      const int64_t length = by_rows ? width : height;
      for (int64_t run = 0; run < (by_rows ? height : width); ++run) {
        float* to = wide + run * (by_rows ? kPanelWidth : kStretch);
        const auto* from = runs.from(run, 0).data;
        int64_t i = 0;
        for (; runs.column_stride == 1 && i + kLanes <= length; i += kLanes)
          hn::Store(few_rows::load_whole<Element>(from + i), Tag(), to + i);
        for (; i < length; ++i)
          to[i] = hn::GetLane(few_rows::load_some<Element>(from + i * runs.column_stride, 1));
      }
      pack_panels(staged, height, width, target + j * depth + k * kPanelWidth);
    }
  }
}

template <class Element>
void unpack(const Rectangle& b, int64_t depth, int64_t columns, float* target) {
  const Source<Element> panels = typed<Element>(b);
  for (int64_t panel = 0; panel < ceil_div(columns, kPanelWidth); ++panel) {
    const auto copy_row = [&](const auto* from, int k) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int64_t lane = 0; lane < kPanelWidth; lane += kLanes)
        hn::Store(narrow_tile::load_row<Element>(from, k, lane), Tag(), target + lane);
      target += kPanelWidth;
    };
    const auto* from = panels.from(0, panel).data;
    int64_t left = depth;
    for (; left >= 4; left -= 4, from += 4 * kPanelWidth) {
#pragma GCC unroll 4
      for (int k = 0; k < 4; ++k) copy_row(from, k);
    }
    for (int k = 0; k < left; ++k) copy_row(from, k);
  }
}

template <class Element>
void stream(const TileMatmul& tile, const Rectangle& b) {
  narrow_tile::multiply_tiles<Element>(tile, typed<Element>(b));
}

template <class Element>
inline constexpr Readers kNarrow{to_panels<Element>, dots<Element>, rows<Element>, unpack<Element>,
                                 stream<Element>};

}  // namespace ortbridge::kernels::HWY_NAMESPACE::readers
HWY_AFTER_NAMESPACE();

#endif
