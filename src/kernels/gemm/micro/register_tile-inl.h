// The part of a TileMatmul whose sums fit the registers. Include after <hwy/highway.h>.

#if defined(ORTBRIDGE_REGISTER_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_REGISTER_TILE_INL_H
#undef ORTBRIDGE_REGISTER_TILE_INL_H
#else
#define ORTBRIDGE_REGISTER_TILE_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "kernels/gemm/micro/multiply_add-inl.h"
#include "kernels/gemm/tile.h"
#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::register_tile {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kPanelWidth>;
using Vector = hn::Vec<Tag>;

inline constexpr int kLanes = hn::MaxLanes(Tag());
// Six rows of sums, one row of b and one element of a fill the registers.
inline constexpr int kVectors = HWY_REGISTERS >= 32 ? 4 : 2;
inline constexpr int kUnroll = 4;
inline constexpr int64_t kLineFloats = 16;

// Addresses to prefetch, one for every kUnroll steps of the sum. They are integers because the
// last ones may lie past the end of an array.
struct Fetch {
  uintptr_t address;
  int64_t step;
};

// Hides a value's origin. Otherwise the compiler gives each row and each unrolled step its own
// pointer, and runs out of registers.
template <class T>
HWY_INLINE void opaque(T& value) {
  asm("" : "+r"(value));
}

HWY_INLINE const float* at_byte(const float* base, int64_t bytes) {
  return reinterpret_cast<const float*>(reinterpret_cast<const char*>(base) + bytes);
}

// The rows of c that a tile has yet to prefetch. All at once, their misses would hold up the loads
// of the operands, so the tile asks for one row after every `pace` unrolled turns of its sum.
struct OutputRows {
  const float* next;
  int64_t stride;
  int64_t left;
  int64_t pace;
};

// What is known of the operands' strides. A constant one costs no addition in each step, which
// counts on a core that decodes for two threads. Both known layouts have b in packed panels.
enum class Layout { any, a_by_rows, a_by_columns };

inline Layout layout_of(const TileMatmul& p) {
  if (p.b.row_stride != kPanelWidth) return Layout::any;
  if (p.a.column_stride == 1) return Layout::a_by_rows;
  return p.a.row_stride == 1 ? Layout::a_by_columns : Layout::any;
}

template <int Rows, int Vectors, bool Pairs, Layout Known>
HWY_INLINE void accumulate(const Matrix& left, const Panels& right, int64_t depth, Fetch& fetch,
                           OutputRows& output, Vector (&sums)[Rows][Vectors]) {
  const Tag d;
  constexpr bool kAdjacentRows = Known == Layout::a_by_columns;
  int64_t a_gap = left.row_stride * sizeof(float);
  int64_t b_gap = (kLanes == kPanelWidth ? right.panel_stride : kLanes) * sizeof(float);
  // x86 addresses reach base + stride and base + 2 * stride for free, so three share a pointer.
  constexpr bool kSecondA = Rows > 3 && !kAdjacentRows;
  const float* a[2] = {left.data, kSecondA ? at_byte(left.data, 3 * a_gap) : nullptr};
  const float* b[2] = {right.data, Vectors > 3 ? at_byte(right.data, 3 * b_gap) : nullptr};
  const auto move_a = [&](int64_t floats) __attribute__((always_inline)) {
    opaque(a[0] += floats);
    if constexpr (kSecondA) opaque(a[1] += floats);
  };
  const auto move_b = [&](int64_t floats) __attribute__((always_inline)) {
    opaque(b[0] += floats);
    if constexpr (Vectors > 3) opaque(b[1] += floats);
  };
  // Constant strides go into the addresses, and their pointers move once for all of the steps.
  constexpr int64_t kStepA = Known == Layout::a_by_rows ? 1 : 0;
  constexpr int64_t kStepB = Known == Layout::any ? 0 : kPanelWidth;
  const auto run = [&](int steps) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int i = 0; i < steps; ++i) {
      Vector row[Vectors];
      asm("" : "+r"(a_gap), "+r"(b_gap), "+r"(a[0]), "+r"(b[0]));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        row[v] = hn::LoadU(d, at_byte(b[v / 3], v % 3 * b_gap) + i * kStepB);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const Vector factor =
            hn::Set(d, kAdjacentRows ? a[0][r] : at_byte(a[r / 3], r % 3 * a_gap)[i * kStepA]);
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          sums[r][v] = multiply_add<Pairs>(factor, row[v], sums[r][v]);
      }
      if constexpr (kStepA == 0) move_a(left.column_stride);
      if constexpr (kStepB == 0) move_b(right.row_stride);
    }
    if constexpr (kStepA != 0) move_a(steps * kStepA);
    if constexpr (kStepB != 0) move_b(steps * kStepB);
  };
  for (int64_t turns = depth / kUnroll; turns > 0;) {
    int64_t stretch = turns;
    if (output.left > 0) {
#pragma GCC unroll 4
      for (int j = 0; j < Vectors * kLanes; j += kLineFloats)
        __builtin_prefetch(output.next + j, 1, 2);
      if (--output.left > 0) {
        output.next += output.stride;
        stretch = std::min(turns, output.pace);
      }
    }
    for (turns -= stretch; stretch > 0; --stretch) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(fetch.address), 0, 2);
      fetch.address += fetch.step;
      run(kUnroll);
    }
  }
#pragma GCC unroll 1
  for (int64_t rest = depth % kUnroll; rest > 0; --rest) run(1);
}

// Out of line, because it is long on targets without masks and only the last columns need it.
HWY_NOINLINE inline void store_part(const float* sums, int64_t rows, int64_t count,
                                    const TileMatmul& p, int64_t row, int64_t column) {
  const Tag d;
  for (int64_t r = row; r < row + rows; ++r, sums += kVectors * kLanes) {
    for (int64_t j = 0; j < count; j += kLanes) {
      const Vector addend =
          p.addend ? hn::LoadN(d, p.addend + r * p.addend_stride + column + j, count - j)
                   : hn::Zero(d);
      Vector result = hn::MulAdd(hn::Load(d, sums + j), hn::Set(d, p.scale), addend);
      if (p.limits) result = lanes::clamp(result, p.limits->low, p.limits->high);
      hn::StoreN(result, d, p.c + r * p.c_stride + column + j, count - j);
    }
  }
}

template <int Rows, int Vectors, bool Pairs, Layout Known>
void multiply_registers(const TileMatmul& p, int64_t row, int64_t column, Fetch fetch,
                        int64_t pace) {
  const Tag d;
  const int64_t c_stride = p.c_stride;
  float* c = p.c + row * c_stride + column;
  Vector sums[Rows][Vectors];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) sums[r][v] = hn::Zero(d);
  }

  OutputRows output{c, c_stride, Rows, pace};
  const Segment whole{0, 0, p.depth};
  for (const Segment& segment : p.segments.empty() ? std::span(&whole, 1) : p.segments) {
    Matrix a = p.a.from(row, 0);
    Panels b = p.b.from(0, column);
    a.data += segment.a_offset;
    b.data += segment.b_offset + column % kPanelWidth;
    accumulate<Rows, Vectors, Pairs, Known>(a, b, segment.depth, fetch, output, sums);
  }

  if (p.columns - column < Vectors * kLanes) {
    HWY_ALIGN float spilled[Rows][kVectors * kLanes];
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) hn::Store(sums[r][v], d, spilled[r] + v * kLanes);
    }
    return store_part(spilled[0], Rows, p.columns - column, p, row, column);
  }
  alignas(64) static constexpr float kZeros[kVectors * kLanes] = {};
  const int64_t addend_stride = p.addend ? p.addend_stride : 0;
  const float* addend = p.addend ? p.addend + row * addend_stride + column : kZeros;
  const Vector scale = hn::Set(d, p.scale);
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] =
          hn::MulAdd(sums[r][v], scale, hn::LoadU(d, addend + r * addend_stride + v * kLanes));
    }
  }
  if (p.limits) {
    const Limits limits = *p.limits;
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] = lanes::clamp(sums[r][v], limits.low, limits.high);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) hn::StoreU(sums[r][v], d, c + r * c_stride + v * kLanes);
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::register_tile
HWY_AFTER_NAMESPACE();

#endif
