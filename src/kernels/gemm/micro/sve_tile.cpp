#include "kernels/gemm/micro/sve_tile.h"

#ifdef ORTBRIDGE_HAS_SVE_TILE
#include <arm_sve.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

// Only these functions may use SVE, and none that other files share.
#define ORTBRIDGE_SVE __attribute__((target("+sve")))
#define ORTBRIDGE_SVE_INLINE __attribute__((target("+sve"), always_inline)) inline

namespace ortbridge::kernels {
namespace {

constexpr int kVectors = 4;

// A vector has no size, so it cannot be in an array. The sums are a pack of parameters.
template <size_t>
using Sum = svfloat32_t;

// The lanes that are used, so that a vector stays inside one panel.
ORTBRIDGE_SVE_INLINE int64_t lane_count() {
  return std::min<int64_t>(std::bit_floor(svcntw()), kPanelWidth);
}

// In assembly, the compiler keeps the order, and so the sums in their registers.
ORTBRIDGE_SVE_INLINE svfloat32_t multiply_add(svbool_t on, svfloat32_t a, svfloat32_t b,
                                              svfloat32_t sum) {
  asm volatile("fmla %0.s, %1/m, %2.s, %3.s" : "+w"(sum) : "Upl"(on), "w"(a), "w"(b) : "memory");
  return sum;
}

ORTBRIDGE_SVE_INLINE void store(const TileMatmul& p, int64_t row, int64_t column, svfloat32_t sum) {
  if (column >= p.columns) return;
  const svbool_t on = svwhilelt_b32(column, std::min(p.columns, column + lane_count()));
  const svfloat32_t addend =
      p.addend ? svld1(on, p.addend + row * p.addend_stride + column) : svdup_f32(0);
  sum = svmla_x(on, addend, sum, p.scale);
  if (p.limits) sum = svmin_x(on, svmax_x(on, sum, p.limits->low), p.limits->high);
  svst1(on, p.c + row * p.c_stride + column, sum);
}

template <size_t... I>
ORTBRIDGE_SVE_INLINE void sum_tile(const TileMatmul& p, int64_t row, int64_t column,
                                   Sum<I>... sums) {
  const int64_t lanes = lane_count(), a_gap = p.a.row_stride;
  const svbool_t on = svwhilelt_b32(int64_t{0}, lanes), all = svptrue_b32();
  int64_t b_at[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    // Past the last column, it reads the first one again.
    const int64_t j = column + v * lanes < p.columns ? column + v * lanes : column;
    b_at[v] = j / kPanelWidth * p.b.panel_stride + j % kPanelWidth;
  }
  const Segment whole{0, 0, p.depth};
  for (const Segment& segment : p.segments.empty() ? std::span(&whole, 1) : p.segments) {
    const float* a = p.a.from(row, 0).data + segment.a_offset;
    const float* b = p.b.data + segment.b_offset;
    for (int64_t k = 0; k < segment.depth; ++k, a += p.a.column_stride, b += p.b.row_stride) {
      const svfloat32_t b0 = svld1(on, b + b_at[0]), b1 = svld1(on, b + b_at[1]),
                        b2 = svld1(on, b + b_at[2]), b3 = svld1(on, b + b_at[3]);
      svfloat32_t factor = svdup_f32(0);
      ((factor = I % kVectors == 0 ? svdup_f32(a[I / kVectors * a_gap]) : factor,
        sums = multiply_add(all, factor,
                            I % 4 == 0   ? b0
                            : I % 4 == 1 ? b1
                            : I % 4 == 2 ? b2
                                         : b3,
                            sums)),
       ...);
    }
  }
  (store(p, row + I / kVectors, column + I % kVectors * lanes, sums), ...);
}

template <size_t... I>
ORTBRIDGE_SVE void multiply_registers(const TileMatmul& p, int64_t row, int64_t column) {
  sum_tile<I...>(p, row, column, (static_cast<void>(I), svdup_f32(0))...);
}

template <size_t... I>
constexpr auto kernel_of(std::index_sequence<I...> /*sums*/) {
  return &multiply_registers<I...>;
}

template <size_t... Row>
constexpr auto kernels_by_rows(std::index_sequence<Row...> /*rows*/) {
  return std::array{kernel_of(std::make_index_sequence<(Row + 1) * kVectors>())...};
}

ORTBRIDGE_SVE int64_t tile_columns() { return kVectors * lane_count(); }

}  // namespace

void multiply_sve_tiles(const TileMatmul& p) {
  static constexpr auto kKernels = kernels_by_rows(std::make_index_sequence<kTileRows>());
  const int64_t step = tile_columns();
  for (int64_t row = 0; row < p.rows; row += kTileRows) {
    for (int64_t column = 0; column < p.columns; column += step)
      kKernels[std::min(kTileRows, p.rows - row) - 1](p, row, column);
  }
}

}  // namespace ortbridge::kernels
#endif
