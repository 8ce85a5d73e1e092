#include "kernels/matrix/tile.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/matrix/tile.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"
#include "kernels/matrix/multiply_add-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Tag = hn::CappedTag<float, kPanelWidth>;
using Vector = hn::Vec<Tag>;

constexpr int kLanes = hn::MaxLanes(Tag());
// Six rows of sums, one row of b and one element of a fill the registers.
constexpr int kVectors = HWY_REGISTERS >= 32 ? 4 : 2;
constexpr int kUnroll = 4;
constexpr int64_t kLineFloats = 16;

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

template <int Rows, int Vectors, bool Pairs>
HWY_INLINE void accumulate(const Matrix& left, const Panels& right, int64_t depth, Fetch& fetch,
                           Vector (&sums)[Rows][Vectors]) {
  const Tag d;
  const int64_t a_row = left.row_stride * sizeof(float);
  const int64_t b_vector = (kLanes == kPanelWidth ? right.panel_stride : kLanes) * sizeof(float);
  // x86 addresses reach base + stride and base + 2 * stride for free, so three share a pointer.
  const float* a[2] = {left.data, Rows > 3 ? at_byte(left.data, 3 * a_row) : nullptr};
  const float* b[2] = {right.data, Vectors > 3 ? at_byte(right.data, 3 * b_vector) : nullptr};
  const auto step = [&]() __attribute__((always_inline)) {
    Vector row[Vectors];
    int64_t a_gap = a_row;
    int64_t b_gap = b_vector;
    asm("" : "+r"(a_gap), "+r"(b_gap), "+r"(a[0]), "+r"(b[0]));
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) row[v] = hn::LoadU(d, at_byte(b[v / 3], v % 3 * b_gap));
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Vector factor = hn::Set(d, *at_byte(a[r / 3], r % 3 * a_gap));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[r][v] = multiply_add<Pairs>(factor, row[v], sums[r][v]);
    }
    a[0] += left.column_stride;
    b[0] += right.row_stride;
    if constexpr (Rows > 3) opaque(a[1] += left.column_stride);
    if constexpr (Vectors > 3) opaque(b[1] += right.row_stride);
  };
  for (; depth >= kUnroll; depth -= kUnroll) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch(reinterpret_cast<const void*>(fetch.address), 0, 2);
    fetch.address += fetch.step;
#pragma GCC unroll 4
    for (int i = 0; i < kUnroll; ++i) step();
  }
#pragma GCC unroll 1
  for (; depth > 0; --depth) step();
}

// Out of line, because it is long on targets without masks and only the last columns need it.
HWY_NOINLINE void store_part(const float* sums, int64_t rows, int64_t count, const TileProduct& p,
                             int64_t row, int64_t column) {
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

template <int Rows, int Vectors, bool Pairs>
void multiply_registers(const TileProduct& p, int64_t row, int64_t column, Fetch fetch) {
  const Tag d;
  const int64_t c_stride = p.c_stride;
  float* c = p.c + row * c_stride + column;
  Vector sums[Rows][Vectors];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = hn::Zero(d);
      if (v * kLanes % kLineFloats == 0) __builtin_prefetch(c + r * c_stride + v * kLanes, 1, 2);
    }
  }

  const Segment whole{0, 0, p.depth};
  for (const Segment& segment : p.segments.empty() ? std::span(&whole, 1) : p.segments) {
    Matrix a = p.a.from(row, 0);
    Panels b = p.b.from(0, column);
    a.data += segment.a_offset;
    b.data += segment.b_offset + column % kPanelWidth;
    accumulate<Rows, Vectors, Pairs>(a, b, segment.depth, fetch, sums);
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

template <bool Pairs, size_t... I>
constexpr auto register_kernels(std::index_sequence<I...>) {
  return std::array{&multiply_registers<I / kVectors + 1, I % kVectors + 1, Pairs>...};
}

// Deals the upcoming memory out to the register tiles of one product. A tile walks a straight
// line: along a run if runs are long, and across the runs if they are short.
class Fetcher {
 public:
  explicit Fetcher(const TileProduct& p) : idle_(reinterpret_cast<uintptr_t>(p.b.data)) {
    Upcoming next = p.upcoming;
    if (next.runs == 0) return;
    int64_t depth = p.segments.empty() ? p.depth : 0;
    for (const Segment& segment : p.segments) depth += segment.depth;
    if (next.stride == next.length) next = {next.data, 1, next.runs * next.length, 0};
    const int64_t lines = ceil_div(next.length, kLineFloats);
    const int64_t tiles = ceil_div(p.rows, kTileRows) * ceil_div(p.columns, kVectors * kLanes);
    const int64_t fetches = depth / kUnroll;
    start_ = reinterpret_cast<uintptr_t>(next.data);
    if (fetches == 0 || tiles == 0) return;
    if (lines >= next.runs || next.runs <= tiles) {
      walks_ = next.runs;
      walk_stride_ = next.stride * sizeof(float);
      walk_bytes_ = lines * kLineBytes;
      // No faster than needed: a burst would hold up the loads of the operands.
      const int64_t tiles_a_walk = std::max<int64_t>(1, tiles / walks_);
      step_ = std::min(kLineBytes, ceil_div(walk_bytes_, tiles_a_walk * fetches));
    } else {
      walks_ = lines;
      walk_stride_ = kLineBytes;
      step_ = next.stride * sizeof(float);
      walk_bytes_ = next.runs * step_;
    }
    tile_bytes_ = step_ * fetches;
  }

  Fetch next() {
    if (walks_ == 0) return {idle_, 0};
    const Fetch fetch{start_ + done_, step_};
    done_ += tile_bytes_;
    if (done_ >= walk_bytes_) {
      done_ = 0;
      start_ += walk_stride_;
      --walks_;
    }
    return fetch;
  }

 private:
  static constexpr int64_t kLineBytes = kLineFloats * sizeof(float);
  uintptr_t idle_;
  uintptr_t start_ = 0;
  int64_t walks_ = 0;
  int64_t walk_stride_ = 0;
  int64_t walk_bytes_ = 0;
  int64_t tile_bytes_ = 0;
  int64_t step_ = 0;
  int64_t done_ = 0;
};

// The next piece of `left`. The last two share evenly: a thin tile cannot keep the FMA units busy.
constexpr int64_t piece(int64_t left, int64_t most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

}  // namespace

void multiply_tiles(const TileProduct& p) {
  constexpr auto kSizes = std::make_index_sequence<kTileRows * kVectors>();
  static constexpr std::array kKernels{register_kernels<false>(kSizes),
                                       register_kernels<kHasPairs>(kSizes)};
  const auto& kernels = kKernels[p.pairs ? 1 : 0];
  Fetcher fetcher(p);
  const int64_t all_vectors = ceil_div(p.columns, kLanes);
  for (int64_t row = 0, rows = 0; row < p.rows; row += rows) {
    rows = piece(p.rows - row, kTileRows);
    for (int64_t vector = 0, vectors = 0; vector < all_vectors; vector += vectors) {
      // Narrower vectors must stay inside one panel.
      vectors = kLanes == kPanelWidth ? piece(all_vectors - vector, kVectors)
                                      : std::min<int64_t>(all_vectors - vector, kVectors);
      kernels[(rows - 1) * kVectors + vectors - 1](p, row, vector * kLanes, fetcher.next());
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void multiply(const TileProduct& product) { ORTBRIDGE_DISPATCH(multiply_tiles)(product); }

}  // namespace ortbridge::kernels
#endif
