#include "kernels/image/convolution/winograd_transforms.h"

#include "kernels/core/simd.h"
#include "kernels/image/convolution/tile_range.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/convolution/winograd_transforms.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/convolution/epilogue-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;
using namespace winograd;

constexpr float kNear2 = kNear * kNear;
constexpr float kFar2 = kFar * kFar;

HWY_INLINE Vector plus(Vector sum, float factor, Vector value) {
  return hn::MulAdd(splat(factor), value, sum);
}

HWY_INLINE void both_signs(Vector even, float point, Vector odd, Vector* out) {
  out[0] = plus(even, point, odd);
  out[1] = hn::NegMulAdd(splat(point), odd, even);
}

// Six samples of the input to the six points.
HWY_INLINE void step(const Vector (&in)[6], Vector (&out)[6]) {
  out[0] = plus(plus(in[4], -kNear2 - kFar2, in[2]), kNear2 * kFar2, in[0]);
  both_signs(plus(in[4], -kFar2, in[2]), kNear, plus(in[3], -kFar2, in[1]), out + 1);
  both_signs(plus(in[4], -kNear2, in[2]), kFar, plus(in[3], -kNear2, in[1]), out + 3);
  out[5] = plus(plus(in[5], -kNear2 - kFar2, in[3]), kNear2 * kFar2, in[1]);
}

// A polynomial's N coefficients to its values at the six points.
template <int N>
HWY_INLINE void step(const Vector (&in)[N], Vector (&out)[6]) {
  out[0] = in[0];
  both_signs(plus(in[0], kNear2, in[2]), kNear, N == 4 ? plus(in[1], kNear2, in[N - 1]) : in[1],
             out + 1);
  both_signs(plus(in[0], kFar2, in[2]), kFar, N == 4 ? plus(in[1], kFar2, in[N - 1]) : in[1],
             out + 3);
  out[5] = in[N - 1];
}

// The transpose of that.
template <int N>
HWY_INLINE void step(const Vector (&in)[6], Vector (&out)[N]) {
  const Vector near_sum = hn::Add(in[1], in[2]);
  const Vector near_gap = hn::Sub(in[1], in[2]);
  const Vector far_sum = hn::Add(in[3], in[4]);
  const Vector far_gap = hn::Sub(in[3], in[4]);
  out[0] = hn::Add(hn::Add(in[0], far_sum), near_sum);
  out[1] = plus(hn::Mul(splat(kNear), near_gap), kFar, far_gap);
  if constexpr (N == 3) {
    out[2] = plus(plus(in[5], kNear2, near_sum), kFar2, far_sum);
  } else {
    out[2] = plus(hn::Mul(splat(kNear2), near_sum), kFar2, far_sum);
    out[3] = plus(plus(in[5], kNear2 * kNear, near_gap), kFar2 * kFar, far_gap);
  }
}

template <class T = float>
struct Grid {
  T* data;
  int64_t row_stride;
  int64_t column_stride;
};

// Applies `step` along both axes of an In x In square of vectors, and gives each result to `put`.
template <int In, int Out, class T, class Put>
HWY_INLINE void transform(const Grid<T>& from, const Put& put) {
  Vector half[In][Out];
  const T* source = from.data;
#pragma GCC unroll 6
  for (int i = 0; i < In; ++i, source += from.row_stride) {
    // Without this the compiler keeps all 36 addresses, on the stack.
    asm("" : "+r"(source));
    Vector row[In];
#pragma GCC unroll 6
    for (int j = 0; j < In; ++j) row[j] = load(source + j * from.column_stride);
    step(row, half[i]);
  }
#pragma GCC unroll 6
  for (int j = 0; j < Out; ++j) {
    Vector column[In];
    Vector result[Out];
#pragma GCC unroll 6
    for (int i = 0; i < In; ++i) column[i] = half[i][j];
    step(column, result);
    put(j, result);
  }
}

template <int In, int Out, class T = const float>
HWY_INLINE void transform_into(const Grid<T>& from, Grid<> to) {
  transform<In, Out>(from, [&](int, const Vector(&column)[Out]) HWY_ATTR {
    asm("" : "+r"(to.data));
#pragma GCC unroll 6
    for (int i = 0; i < Out; ++i) store(column[i], to.data + i * to.row_stride);
    to.data += to.column_stride;
  });
}

HWY_INLINE Grid<> grid_of(const Spectrum& spectrum, int64_t row, int64_t column) {
  return {spectrum.at(0, row) + column, 6 * spectrum.position_stride, spectrum.position_stride};
}

// Stays zero until it meets an infinity or a NaN.
HWY_INLINE Vector taint(Vector so_far, Vector value) { return hn::MulAdd(value, splat(0), so_far); }
HWY_INLINE bool is_clean(Vector tainted) { return hn::AllFalse(Tag(), hn::IsNaN(tainted)); }

// Both write a whole vector, with zeros past `count`.
HWY_INLINE void copy_lanes(const float* from, int64_t count, float* to) {
  store(load(from, count), to);
}
HWY_INLINE void copy_lanes(const uint16_t* from, int64_t count, uint16_t* to) {
  if (count >= kLanes) return hn::StoreU(hn::LoadU(Halves(), from), Halves(), to);
  std::fill(std::copy_n(from, count, to), to + kLanes, 0);
}

// Squares of N x N pixels that start `shift` before each tile.
template <int N, class T>
void transform_tiles(const Image image, const T* data, const Axes& grid, const Axes& shift,
                     Range tiles, Range channels, const Spectrum to) {
  const int64_t row_stride = image.size[2] * image.channels;
  const int64_t width = round_up(channels.count, kPanelWidth);
  Cursor tile(grid, tiles.first);
  for (int64_t t = 0; t < tiles.count; ++t, tile.advance()) {
    const int64_t top = tile.at[1] * kTile - shift[1];
    const int64_t left = tile.at[2] * kTile - shift[2];
    const int64_t corner = image.offset(tile.sample, {0, top, left}) + channels.first;
    const int64_t rows[2] = {std::max<int64_t>(-top, 0), std::min<int64_t>(image.size[1] - top, N)};
    const int64_t columns[2] = {std::max<int64_t>(-left, 0),
                                std::min<int64_t>(image.size[2] - left, N)};
    const bool inside = rows[1] - rows[0] == N && columns[1] - columns[0] == N;
    HWY_ALIGN T padded[N * N * kLanes];
    if (!inside) std::fill_n(padded, N * N * kLanes, T{0});
    for (int64_t c = 0; c < width; c += kLanes) {
      Grid<const T> from{padded, N * kLanes, kLanes};
      if (inside && c + kLanes <= channels.count) {
        from = {data + corner + c, row_stride, image.channels};
      } else {
        const int64_t count = std::max<int64_t>(channels.count - c, 0);
        for (int64_t i = rows[0]; i < rows[1]; ++i) {
          for (int64_t j = columns[0]; j < columns[1]; ++j) {
            copy_lanes(data + (corner + i * row_stride + j * image.channels + c), count,
                       padded + (i * N + j) * kLanes);
          }
        }
      }
      transform_into<N, 6>(from, grid_of(to, t, c));
    }
  }
}

template <int N>
void transform_tiles(const Image& image, const Axes& grid, const Axes& shift, Range tiles,
                     Range channels, const Spectrum& to) {
  if (image.halves)
    return transform_tiles<N>(image, image.halves, grid, shift, tiles, channels, to);
  transform_tiles<N, float>(image, image.data, grid, shift, tiles, channels, to);
}

}  // namespace

void input_to_spectrum(const Convolution& c, Range tiles, Range channels, const Spectrum& to) {
  transform_tiles<6>(c.input, tile_grid(c.output), input_shift(c), tiles, channels, to);
}

void gradient_to_spectrum(const Convolution& c, Range tiles, Range channels, const Spectrum& to) {
  transform_tiles<kTile>(c.output, tile_grid(c.output), {}, tiles, channels, to);
}

bool spectrum_to_output(const Image image, const ConvEpilogue epilogue, Range tiles, Range channels,
                        const Spectrum from) {
  const int64_t row_stride = image.size[2] * image.channels;
  Vector tainted = splat(0);
  Cursor tile(tile_grid(image), tiles.first);
  for (int64_t t = 0; t < tiles.count; ++t, tile.advance()) {
    const Axes corner{0, tile.at[1] * kTile, tile.at[2] * kTile};
    const int64_t rows = image.size[1] - corner[1];
    const int64_t columns = image.size[2] - corner[2];
    for (int64_t k = 0; k < channels.count; k += kLanes) {
      const int64_t count = channels.count - k;
      const int64_t first = image.offset(tile.sample, corner) + channels.first + k;
      const Vector bias =
          epilogue.bias ? load(epilogue.bias + channels.first + k, count) : splat(0);
      transform<6, kTile>(grid_of(from, t, k), [&](int j, const Vector(&column)[kTile]) HWY_ATTR {
        if (j >= columns) return;
        int64_t at = first + j * image.channels;
#pragma GCC unroll 4
        for (int i = 0; i < kTile; ++i, at += row_stride) {
          if (i >= rows) break;
          tainted = taint(tainted, column[i]);
          store(finish(epilogue, hn::Add(column[i], bias), at, count), image.data + at, count);
        }
      });
    }
  }
  return is_clean(tainted);
}

bool filter_to_spectrum(const FilterBlock from, int64_t channels, int64_t columns, bool flipped,
                        const Spectrum to) {
  const int64_t tap = flipped ? -from.tap_stride : from.tap_stride;
  const float* first = from.data + (flipped ? 8 * from.tap_stride : 0);
  // A tap that dwarfs the rest dwarfs one of two corners. This position sums all nine taps, each
  // times 1 to 5.
  constexpr int64_t kMixed = 21;
  constexpr float kMostGain = 16;
  Vector top = splat(0), bottom = splat(0), mixed = splat(0);
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t k = 0; k < round_up(columns, kPanelWidth); k += kLanes) {
      const float* taps =
          first + k / kPanelWidth * from.panel_stride + c * kPanelWidth + k % kPanelWidth;
      transform_into<3, 6>({taps, 3 * tap, tap}, grid_of(to, c, k));
      top = hn::Max(top, hn::Abs(load(taps)));
      bottom = hn::Max(bottom, hn::Abs(load(taps + 8 * tap)));
      mixed = hn::Max(mixed, hn::Abs(load(to.at(kMixed, c) + k)));
    }
  }
  // A corner that is all zero belongs to a mask.
  const float limit = hn::ReduceMax(Tag(), mixed) / (kMostGain * kWidestRange);
  const float first_peak = hn::ReduceMax(Tag(), top), last_peak = hn::ReduceMax(Tag(), bottom);
  return (first_peak == 0 || first_peak >= limit) && (last_peak == 0 || last_peak >= limit);
}

bool spectrum_to_filter(const Spectrum from, int64_t channels, int64_t columns,
                        const FilterSums to) {
  Vector tainted = splat(0);
  for (int64_t c = 0; c < channels; ++c) {
    for (int64_t k = 0; k < columns; k += kLanes) {
      float* taps = to.data + c * to.channel_stride + k;
      transform<6, 3>(grid_of(from, c, k), [&](int j, const Vector(&column)[3]) HWY_ATTR {
        tainted = taint(tainted, hn::Add(hn::Add(column[0], column[1]), column[2]));
#pragma GCC unroll 3
        for (int i = 0; i < 3; ++i) store(column[i], taps + (3 * i + j) * to.tap_stride);
      });
    }
  }
  return is_clean(tainted);
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels::winograd {

void transform_input(const Convolution& c, Range tiles, Range channels, const Spectrum& to) {
  ORTBRIDGE_DISPATCH(input_to_spectrum)(c, tiles, channels, to);
}

void transform_gradient(const Convolution& c, Range tiles, Range channels, const Spectrum& to) {
  ORTBRIDGE_DISPATCH(gradient_to_spectrum)(c, tiles, channels, to);
}

bool restore_output(const Convolution& c, Range tiles, Range channels, const Spectrum& from) {
  const auto restore = ORTBRIDGE_DISPATCH(spectrum_to_output);
  if (!c.epilogue.program) return restore(c.output, c.epilogue, tiles, channels, from);
  // A few neighbouring tiles become a small image, which the program then reads.
  constexpr int64_t kMostTiles = 8;
  alignas(64) float staged[kMostTiles * kTile * kTile * kTileColumns];
  const ConvEpilogue only_bias{c.epilogue.bias ? c.epilogue.bias + channels.first : nullptr};
  const Axes grid = tile_grid(c.output);
  const Axes& size = c.output.size;
  bool finite = true;
  for (int64_t done = 0, count = 0; done < tiles.count; done += count) {
    const Cursor tile(grid, tiles.first + done);
    count = std::min({kMostTiles, tiles.count - done, grid[2] - tile.at[2]});
    const Axes corner{0, tile.at[1] * kTile, tile.at[2] * kTile};
    const int64_t rows = std::min(kTile, size[1] - corner[1]);
    const int64_t length = std::min(count * kTile, size[2] - corner[2]);
    finite &= restore({staged, 1, {1, rows, length}, channels.count}, only_bias, {0, count},
                      {0, channels.count}, from.on(from.at(0, done)));
    const int64_t pixel = c.output.offset(tile.sample, corner) / c.output.channels;
    const int64_t joined = length == size[2] ? rows : 1;
    for (int64_t row = 0; row < rows; row += joined) {
      c.epilogue.program->run(pixel + row * size[2], channels.first, joined * length,
                              channels.count,
                              rectangle_at(staged + row * length * channels.count, channels.count));
    }
  }
  return finite;
}

bool transform_filter(const FilterBlock& from, int64_t channels, int64_t columns, bool flipped,
                      const Spectrum& to) {
  return ORTBRIDGE_DISPATCH(filter_to_spectrum)(from, channels, columns, flipped, to);
}

bool restore_filter(const Spectrum& from, int64_t channels, int64_t columns, const FilterSums& to) {
  return ORTBRIDGE_DISPATCH(spectrum_to_filter)(from, channels, columns, to);
}

}  // namespace ortbridge::kernels::winograd
#endif
