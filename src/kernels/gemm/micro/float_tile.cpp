// Cuts a TileMatmul into register tiles, and tells each what to prefetch.
#include "kernels/gemm/tile.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/core/simd.h"
#include "kernels/gemm/micro/sve_tile.h"
#include "kernels/gemm/micro/table.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/micro/float_tile.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/gemm/micro/register_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace register_tile;

// Thin tiles are rare, so one copy of each serves every layout.
template <bool Pairs, Layout Known, size_t... I>
constexpr auto register_kernels(std::index_sequence<I...>) {
  return std::array{&multiply_registers < I / kVectors + 1, I % kVectors + 1, Pairs,
                    I / kVectors + 1 == kTileRows ? Known : Layout::any > ...};
}

template <bool Pairs>
constexpr auto kernels_by_layout() {
  constexpr auto kSizes = std::make_index_sequence<kTileRows * kVectors>();
  return std::array{register_kernels<Pairs, Layout::any>(kSizes),
                    register_kernels<Pairs, Layout::a_by_rows>(kSizes),
                    register_kernels<Pairs, Layout::a_by_columns>(kSizes)};
}

int64_t depth_of(const TileMatmul& p) {
  int64_t depth = p.segments.empty() ? p.depth : 0;
  for (const Segment& segment : p.segments) depth += segment.depth;
  return depth;
}

// Deals the upcoming memory out to the register tiles of one product. A tile walks a straight
// line: along a run if runs are long, and across the runs if they are short.
class Fetcher {
 public:
  explicit Fetcher(const TileMatmul& p) : idle_(reinterpret_cast<uintptr_t>(p.b.data)) {
    Upcoming next = p.upcoming;
    if (next.runs == 0) return;
    if (next.stride == next.length) next = {next.data, 1, next.runs * next.length, 0};
    const int64_t lines = ceil_div(next.length, kLineFloats);
    const int64_t tiles = ceil_div(p.rows, kTileRows) * ceil_div(p.columns, kVectors * kLanes);
    const int64_t fetches = depth_of(p) / kUnroll;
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

HWY_INLINE void fetch_tile(const Companion& matrix, int64_t row, int64_t rows, int64_t column,
                           int64_t columns) {
  constexpr int64_t kLine = 64;
  const char* start = matrix.data + row * matrix.row_stride + column * matrix.width;
  for (; rows > 0; --rows, start += matrix.row_stride) {
    for (int64_t byte = 0; byte < columns * matrix.width; byte += kLine)
      __builtin_prefetch(start + byte, 0, 2);
  }
}

// The next piece of `left`. The last two share evenly: a thin tile cannot keep the FMA units busy.
constexpr int64_t piece(int64_t left, int64_t most) {
  return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

}  // namespace

template <bool Pairs>
void multiply_tiles(const TileMatmul& p) {
  static constexpr auto kKernels = kernels_by_layout<Pairs>();
  const auto& kernels = kKernels[static_cast<size_t>(layout_of(p))];
  // The last row of c is asked for in time to arrive.
  const int64_t pace = std::min<int64_t>(depth_of(p) / kUnroll / (kTileRows + 2), 4);
  Fetcher fetcher(p);
  const int64_t all_vectors = ceil_div(p.columns, kLanes);
  for (int64_t row = 0, rows = 0; row < p.rows; row += rows) {
    rows = piece(p.rows - row, kTileRows);
    for (int64_t vector = 0, vectors = 0; vector < all_vectors; vector += vectors) {
      // Narrower vectors must stay inside one panel.
      vectors = kLanes == kPanelWidth ? piece(all_vectors - vector, kVectors)
                                      : std::min<int64_t>(all_vectors - vector, kVectors);
      for (const Companion& matrix : p.companions)
        fetch_tile(matrix, row, rows, vector * kLanes, vectors * kLanes);
      kernels[(rows - 1) * kVectors + vectors - 1](p, row, vector * kLanes, fetcher.next(), pace);
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

namespace {

struct FloatKernel {
  Needs needs;
  // See TileMatmul::pairs.
  bool pairs;
  void (*multiply)(const TileMatmul&);
};

constexpr FloatKernel kFloatKernels[] = {
#ifdef __x86_64__
    {{Simd::avx512}, false, N_AVX3::multiply_tiles<false>},
    {{Simd::avx512, Extension::avx512_bfloat16}, true, N_AVX3::multiply_tiles<true>},
    {{Simd::avx2}, false, N_AVX2::multiply_tiles<false>},
#elif defined(__aarch64__)
    {{Simd::baseline, Extension::arm_bfloat16}, true, HWY_STATIC_NAMESPACE::multiply_tiles<true>},
#endif
#ifdef ORTBRIDGE_HAS_SVE_TILE
    {{Simd::baseline, Extension::arm_long_vectors}, false, multiply_sve_tiles},
#endif
    {{Simd::baseline}, false, HWY_STATIC_DISPATCH(multiply_tiles) < false > },
};

const FloatKernel* float_kernel(bool pairs) {
  return first_row(kFloatKernels, [&](const FloatKernel& row) { return row.pairs == pairs; });
}

}  // namespace

bool multiplies_pairs() { return float_kernel(true) != nullptr; }

void multiply(const TileMatmul& product) { float_kernel(product.pairs)->multiply(product); }

}  // namespace ortbridge::kernels
#endif
