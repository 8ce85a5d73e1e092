// A TileMatmul over panels of a narrow type, which are widened in registers. With few rows the time
// goes on reading the weights, so it falls with their size. Include after <hwy/highway.h>.

#if defined(ORTBRIDGE_NARROW_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_NARROW_TILE_INL_H
#undef ORTBRIDGE_NARROW_TILE_INL_H
#else
#define ORTBRIDGE_NARROW_TILE_INL_H
#endif

#include "kernels/gemm/micro/few_rows-inl.h"
#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::narrow_tile {

namespace hn = hwy::HWY_NAMESPACE;
using few_rows::kLanes;
using few_rows::Tag;
using few_rows::Vector;

// A tile is one panel wide.
inline constexpr int kVectors = kPanelWidth / kLanes;
inline constexpr int kMostRows = std::min(HWY_REGISTERS >= 32 ? 20 / kVectors : 10 / kVectors, 8);
inline constexpr int kTurn = 4;

template <class Element>
HWY_INLINE Vector load_row(const typename Element::Stored* four_rows, int k, int64_t lane) {
  if constexpr (requires { Element::load_row(four_rows, k, lane); }) {
    return Element::load_row(four_rows, k, lane);
  } else {
    return few_rows::load_whole<Element>(four_rows + k * kPanelWidth + lane);
  }
}

// `fetch` is an address to prefetch in each turn, which then moves on by `fetch_step`.
template <class Element, int Rows>
void multiply_registers(const TileMatmul& p, int64_t row, int64_t column,
                        const typename Element::Stored* b, uintptr_t fetch, int64_t fetch_step) {
  // Enough sums in flight to keep the units busy.
  constexpr int kChains = Rows * kVectors >= 8 ? 1 : Rows * kVectors >= 4 ? 2 : 4;
  const Tag d;
  Vector sums[kChains][Rows][kVectors];
  const float* a[Rows];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
    a[r] = p.a.from(row + r, 0).data;
#pragma GCC unroll 16
    for (int i = 0; i < kChains * kVectors; ++i) sums[i / kVectors][r][i % kVectors] = hn::Zero(d);
  }
  const int64_t stride = p.a.column_stride;
  int64_t at = 0;
  const auto step = [&](int k, int chain) __attribute__((always_inline)) {
    Vector weights[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) weights[v] = load_row<Element>(b, k, v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vector factor = hn::Set(d, a[r][at]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        sums[chain][r][v] = multiply_add<false>(factor, weights[v], sums[chain][r][v]);
    }
    at += stride;
    // Or the compiler loads all of a turn first, and runs out of registers.
    asm("" : "+r"(at), "+r"(b));
  };
  int64_t left = p.depth;
  for (; left >= kTurn; left -= kTurn, b += kTurn * kPanelWidth, fetch += fetch_step) {
#pragma GCC unroll 2
    for (size_t byte = 0; byte < kTurn * kPanelWidth * sizeof(*b); byte += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(fetch + byte), 0, 2);
    }
#pragma GCC unroll 4
    for (int k = 0; k < kTurn; ++k) step(k, k % kChains);
  }
#pragma GCC unroll 1
  for (int k = 0; k < left; ++k) step(k, 0);

#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const int64_t j = column + v * kLanes, count = p.columns - j;
      if (count <= 0) continue;
      Vector sum = sums[0][r][v];
#pragma GCC unroll 4
      for (int chain = 1; chain < kChains; ++chain) sum = hn::Add(sum, sums[chain][r][v]);
      const Vector addend =
          p.addend ? lanes::load(p.addend + (row + r) * p.addend_stride + j, count) : hn::Zero(d);
      lanes::store(hn::MulAdd(sum, hn::Set(d, p.scale), addend), p.c + (row + r) * p.c_stride + j,
                   count);
    }
  }
}

template <class Element, size_t... I>
constexpr auto kernels_by_rows(std::index_sequence<I...>) {
  return std::array{&multiply_registers<Element, I + 1>...};
}

// The tiles of one panel share the fetching of the next.
template <class Element>
void multiply_tiles(const TileMatmul& p, const few_rows::Source<Element>& panels) {
  static constexpr auto kKernels = kernels_by_rows<Element>(std::make_index_sequence<kMostRows>());
  constexpr int64_t kRowBytes = kPanelWidth * sizeof(*panels.data);
  const int64_t tiles = ceil_div(p.rows, kMostRows);
  for (int64_t column = 0; column < p.columns; column += kPanelWidth) {
    const auto* b = panels.from(0, column / kPanelWidth).data;
    const uintptr_t next = reinterpret_cast<uintptr_t>(b) + panels.column_stride * sizeof(*b);
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t rows = ceil_div(p.rows - row, tiles - tile);
      kKernels[rows - 1](p, row, column, b, next + p.depth * kRowBytes * tile / tiles,
                         ceil_div(kTurn * kRowBytes, tiles));
      row += rows;
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::narrow_tile
HWY_AFTER_NAMESPACE();

#endif
