#include "kernels/gemm/few_rows.h"

#include <algorithm>

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/few_rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/gemm/multiply_add-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kPanelWidth>;
using Vector = hn::Vec<Tag>;
using Quad = hn::Full128<float>;

constexpr int kLanes = hn::MaxLanes(Tag());
constexpr int kColumns = 4;
constexpr int kRows = HWY_REGISTERS >= 32 ? 4 : 2;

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

template <int Rows, bool Pairs>
HWY_INLINE void dot_tile(const TileMatmul& p, const Matrix& b, int64_t row, int64_t column) {
  const Tag d;
  const int64_t count = std::min<int64_t>(kColumns, p.columns - column);
  const float* a = p.a.from(row, 0).data;
  // Short columns end before the processor's own prefetcher has found them.
  const int64_t ahead = 2 * kColumns * b.column_stride;
  const float* columns[kColumns];
  Vector sums[Rows][kColumns];
#pragma GCC unroll 4
  for (int j = 0; j < kColumns; ++j) {
    columns[j] = b.from(0, column + std::min<int64_t>(j, count - 1)).data;
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) sums[r][j] = hn::Zero(d);
  }
  const auto step = [&](int64_t k, auto load) __attribute__((always_inline)) {
    Vector left[Rows];
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) left[r] = load(a + r * p.a.row_stride + k);
#pragma GCC unroll 4
    for (int j = 0; j < kColumns; ++j) {
      const Vector right = load(columns[j] + k);
      __builtin_prefetch(columns[j] + k + ahead, 0, 2);
#pragma GCC unroll 4
      for (int r = 0; r < Rows; ++r) sums[r][j] = multiply_add<Pairs>(left[r], right, sums[r][j]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= p.depth; k += kLanes) {
    step(k, [&](const float* from) { return hn::LoadU(d, from); });
  }
  if (k < p.depth) step(k, [&](const float* from) { return hn::LoadN(d, from, p.depth - k); });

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

template <int Rows, bool Pairs>
HWY_INLINE void dot_rows(const TileMatmul& p, const Matrix& b, int64_t row, int64_t column) {
  for (; row + Rows <= p.rows; row += Rows) dot_tile<Rows, Pairs>(p, b, row, column);
  if constexpr (Rows > 1) dot_rows<Rows / 2, Pairs>(p, b, row, column);
}

// Adds Depth rows of b, from row k on, to Vectors vectors of each row of c. If Vectors is 1, there
// may be fewer columns than that left.
template <int Depth, int Vectors>
HWY_INLINE void add_rows(const TileMatmul& p, const Matrix& b, int64_t k, int64_t column) {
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
      rows[i][v] = load(b.data + (k + i) * b.row_stride + column + v * kLanes);
      __builtin_prefetch(b.data + (k + i + Depth) * b.row_stride + column + v * kLanes, 0, 2);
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

template <int Depth>
HWY_INLINE void sweep_rows(const TileMatmul& p, const Matrix& b, int64_t& k) {
  for (; k + Depth <= p.depth; k += Depth) {
    int64_t column = 0;
    for (; column + 2 * kLanes <= p.columns; column += 2 * kLanes)
      add_rows<Depth, 2>(p, b, k, column);
    for (; column < p.columns; column += kLanes) add_rows<Depth, 1>(p, b, k, column);
  }
}

}  // namespace

// The operands are copies, so that the compiler knows that no store changes them.
void row_tiles(TileMatmul p, Matrix b) {  // NOLINT(performance-unnecessary-value-param)
  int64_t k = 0;
  sweep_rows<2 * kRows>(p, b, k);
  sweep_rows<1>(p, b, k);
}

void dot_tiles(const TileMatmul& p, const Matrix& b) {
  for (int64_t column = 0; column < p.columns; column += kColumns) {
    p.pairs ? dot_rows<kRows, kHasPairs>(p, b, 0, column) : dot_rows<kRows, false>(p, b, 0, column);
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void multiply_by_dots(const TileMatmul& product, const Matrix& b) {
  ORTBRIDGE_DISPATCH(dot_tiles)(product, b);
}

void multiply_by_rows(const TileMatmul& product, const Matrix& b) {
  ORTBRIDGE_DISPATCH(row_tiles)(product, b);
}

}  // namespace ortbridge::kernels
#endif
