// The transforms of Winograd's F(4x4, 3x3), which takes 36 products for a tile in place of 144.
//
// The polynomials are evaluated at 0, +-5/8, +-3/2 and infinity. These points lose several times
// less precision than the textbook's 0, +-1 and +-2, and all their powers are exact in float32.
#pragma once

#include "kernels/image/convolution/problem.h"

namespace ortbridge::kernels::winograd {

inline constexpr int64_t kTile = 4;
inline constexpr int64_t kPositions = 36;
inline constexpr float kNear = 0.625F;
inline constexpr float kFar = 1.5F;

// The transforms leave out Lagrange's denominators. The product at `position` is scaled by this.
constexpr float scale_at(int64_t position) {
  constexpr double kA = kNear * kNear;
  constexpr double kB = kFar * kFar;
  constexpr double kDenominators[6] = {
      kA * kB, 2 * kA * (kA - kB), 2 * kA * (kA - kB), 2 * kB * (kB - kA), 2 * kB * (kB - kA), 1};
  return static_cast<float>(1 / (kDenominators[position / 6] * kDenominators[position % 6]));
}

// An array [position, row, width], whose width is a multiple of 16.
struct Spectrum {
  float* data = nullptr;
  int64_t width = 0;
  int64_t position_stride = 0;

  // Positions lie an odd number of cache lines apart: a transform touches all of them at once.
  static Spectrum of(int64_t rows, int64_t columns) {
    const int64_t width = round_up(columns, kPanelWidth);
    return {nullptr, width, (rows * width / kPanelWidth | 1) * kPanelWidth};
  }
  int64_t size() const { return kPositions * position_stride; }
  Spectrum on(float* memory) const { return {memory, width, position_stride}; }
  float* at(int64_t position, int64_t row = 0) const {
    return data + position * position_stride + row * width;
  }
  Matrix matrix(int64_t position) const { return {at(position), width}; }
  Panels panels(int64_t position) const { return {at(position), width}; }
};

// The number of tiles along each axis.
inline Axes tile_grid(const Image& output) {
  return {1, ceil_div(output.size[1], kTile), ceil_div(output.size[2], kTile)};
}

// How far before the input the first tile starts.
inline Axes input_shift(const Convolution& c) {
  const Axes& pad = c.window.pad_before;
  return c.transposed ? Axes{0, 2 - pad[1], 2 - pad[2]} : pad;
}

// Each of these has a row for each tile.
void transform_input(const Convolution& c, Range tiles, Range channels, const Spectrum& to);
void transform_gradient(const Convolution& c, Range tiles, Range channels, const Spectrum& to);
// Applies the epilogue too, to at most kTileColumns channels. Returns whether all was finite.
bool restore_output(const Convolution& c, Range tiles, Range channels, const Spectrum& from);

// These have a row for each input channel. `flipped` turns the filter by half a turn. Both
// return whether the result can be trusted: a tap that dwarfs the others would reach outputs for
// which it lies on the padding, and so would an infinity.
bool transform_filter(const FilterBlock& from, int64_t channels, int64_t columns, bool flipped,
                      const Spectrum& to);
bool restore_filter(const Spectrum& from, int64_t channels, int64_t columns, const FilterSums& to);

}  // namespace ortbridge::kernels::winograd
