// The products of few_rows.h, for a right operand of any element type. `Element` is a format's: see
// formats/readers-inl.h. Include after <hwy/highway.h>.

#if defined(ORTBRIDGE_FEW_ROWS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_FEW_ROWS_INL_H
#undef ORTBRIDGE_FEW_ROWS_INL_H
#else
#define ORTBRIDGE_FEW_ROWS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "kernels/gemm/micro/multiply_add-inl.h"
#include "kernels/gemm/tile.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::few_rows {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kPanelWidth>;
using Vector = hn::Vec<Tag>;
using Quad = hn::Full128<float>;

inline constexpr int kLanes = hn::MaxLanes(Tag());
inline constexpr int kColumns = 4;
inline constexpr int kRows = HWY_REGISTERS >= 32 ? 4 : 2;

template <class Element>
using Source = MatrixOf<typename Element::Stored>;

// As float32: a whole vector, or the first `count` elements if they are fewer.
template <class Element>
HWY_INLINE Vector load_whole(const typename Element::Stored* from) {
  return Element::widen(hn::LoadU(hn::Rebind<typename Element::Stored, Tag>(), from));
}
template <class Element>
HWY_INLINE Vector load_some(const typename Element::Stored* from, size_t count) {
  return Element::widen(hn::LoadN(hn::Rebind<typename Element::Stored, Tag>(), from, count));
}

template <class D>
HWY_INLINE hn::Vec<Quad> add_blocks(D, hn::Vec<D> v) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return v;
  } else {
    const hn::Half<D> half;
    return add_blocks(half, hn::Add(hn::LowerHalf(half, v), hn::UpperHalf(half, v)));
  }
}

// Lane i is the sum of the lanes of v[i].
HWY_INLINE hn::Vec<Quad> totals(const Vector (&v)[kColumns]) {
  const Tag d;
  const Vector even =
      hn::Add(hn::InterleaveLower(d, v[0], v[2]), hn::InterleaveUpper(d, v[0], v[2]));
  const Vector odd =
      hn::Add(hn::InterleaveLower(d, v[1], v[3]), hn::InterleaveUpper(d, v[1], v[3]));
  return add_blocks(d,
                    hn::Add(hn::InterleaveLower(d, even, odd), hn::InterleaveUpper(d, even, odd)));
}

template <class Element, int Rows, bool Pairs>
HWY_INLINE void dot_tile(const TileMatmul& p, const Source<Element>& b, int64_t row,
                         int64_t column) {
  const Tag d;
  const int64_t count = std::min<int64_t>(kColumns, p.columns - column);
  const float* a = p.a.from(row, 0).data;
  // Short columns end before the processor's own prefetcher has found them.
  const int64_t ahead = 2 * kColumns * b.column_stride;
  const typename Element::Stored* columns[kColumns];
  Vector sums[Rows][kColumns];
#pragma GCC unroll 4
  for (int j = 0; j < kColumns; ++j) {
    columns[j] = b.from(0, column + std::min<int64_t>(j, count - 1)).data;
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) sums[r][j] = hn::Zero(d);
  }
  const auto step = [&](int64_t k, bool whole) __attribute__((always_inline)) {
    Vector left[Rows];
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      const float* from = a + r * p.a.row_stride + k;
      left[r] = whole ? hn::LoadU(d, from) : hn::LoadN(d, from, p.depth - k);
    }
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      const Vector right = whole ? load_whole<Element>(columns[j] + k)
                                 : load_some<Element>(columns[j] + k, p.depth - k);
      __builtin_prefetch(columns[j] + k + ahead, 0, 2);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) sums[r][j] = multiply_add<Pairs>(left[r], right, sums[r][j]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= p.depth; k += kLanes) step(k, true);
  if (k < p.depth) step(k, false);

  const Quad q;
#pragma GCC unroll 4
  for (int r = 0; r < Rows; ++r) {
    const auto addend = p.addend
                            ? hn::LoadN(q, p.addend + (row + r) * p.addend_stride + column, count)
                            : hn::Zero(q);
    hn::StoreN(hn::MulAdd(totals(sums[r]), hn::Set(q, p.scale), addend), q,
               p.c + (row + r) * p.c_stride + column, count);
  }
}

template <class Element, int Rows, bool Pairs>
HWY_INLINE void dot_rows(const TileMatmul& p, const Source<Element>& b, int64_t row,
                         int64_t column) {
  for (; row + Rows <= p.rows; row += Rows) dot_tile<Element, Rows, Pairs>(p, b, row, column);
  if constexpr (Rows > 1) dot_rows<Element, Rows / 2, Pairs>(p, b, row, column);
}

// Adds Depth rows of b, from row k on, to Vectors vectors of each row of c. If Vectors is 1, there
// may be fewer columns than that left.
template <class Element, int Depth, int Vectors>
HWY_INLINE void add_rows(const TileMatmul& p, const Source<Element>& b, int64_t k, int64_t column) {
  const Tag d;
  const size_t count = p.columns - column;
  const auto load = [&](const float* from) {
    return Vectors == 1 ? hn::LoadN(d, from, count) : hn::LoadU(d, from);
  };
  Vector rows[Depth][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Depth; ++i) {
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      const auto* from = b.data + (k + i) * b.row_stride + column + v * kLanes;
      rows[i][v] = Vectors == 1 ? load_some<Element>(from, count) : load_whole<Element>(from);
      __builtin_prefetch(from + Depth * b.row_stride, 0, 2);
    }
  }
  for (int64_t r = 0; r < p.rows; ++r) {
    const float* a = p.a.from(r, k).data;
    float* c = p.c + r * p.c_stride + column;
    const float* before = k > 0 ? c : p.addend ? p.addend + r * p.addend_stride + column : nullptr;
#pragma GCC unroll 2
    for (int v = 0; v < Vectors; ++v) {
      Vector sum = hn::Zero(d);
#pragma GCC unroll 8
      for (int i = 0; i < Depth; ++i)
        sum = hn::MulAdd(hn::Set(d, a[i * p.a.column_stride]), rows[i][v], sum);
      sum = hn::MulAdd(sum, hn::Set(d, p.scale), before ? load(before + v * kLanes) : hn::Zero(d));
      Vectors == 1 ? hn::StoreN(sum, d, c, count) : hn::StoreU(sum, d, c + v * kLanes);
    }
  }
}

template <class Element, int Depth>
HWY_INLINE void sweep_rows(const TileMatmul& p, const Source<Element>& b, int64_t& k) {
  for (; k + Depth <= p.depth; k += Depth) {
    int64_t column = 0;
    for (; column + 2 * kLanes <= p.columns; column += 2 * kLanes)
      add_rows<Element, Depth, 2>(p, b, k, column);
    for (; column < p.columns; column += kLanes) add_rows<Element, Depth, 1>(p, b, k, column);
  }
}

// The operands are copies, so that the compiler knows that no store changes them.
template <class Element>
void row_tiles(TileMatmul p, Source<Element> b) {  // NOLINT(performance-unnecessary-value-param)
  int64_t k = 0;
  sweep_rows<Element, 2 * kRows>(p, b, k);
  sweep_rows<Element, 1>(p, b, k);
}

template <class Element>
void dot_tiles(const TileMatmul& p, const Source<Element>& b) {
  constexpr bool kPairs = kHasPairs && std::is_same_v<typename Element::Stored, float>;
  for (int64_t column = 0; column < p.columns; column += kColumns) {
    p.pairs ? dot_rows<Element, kRows, kPairs>(p, b, 0, column)
            : dot_rows<Element, kRows, false>(p, b, 0, column);
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::few_rows
HWY_AFTER_NAMESPACE();

#endif
