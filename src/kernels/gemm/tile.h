// The float32 matrix product on one thread, for operands that the caller has cut to fit the cache.
// Gemm, attention and convolution are built on it. Each function picks its SIMD target itself.
#pragma once

#include <cstdint>
#include <span>

#include "schema/panel.h"

namespace ortbridge::kernels {

// A product is fastest when its rows and columns are multiples of these.
inline constexpr int64_t kTileRows = 6;
inline constexpr int64_t kTileColumns = 64;

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

// Element (i, j) is data[i * row_stride + j * column_stride].
template <class T>
struct MatrixOf {
  const T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;

  MatrixOf from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
  MatrixOf transposed() const { return {data, column_stride, row_stride}; }
};
using Matrix = MatrixOf<float>;

// Element (k, j) is data[k * row_stride + j / 16 * panel_stride + j % 16]. The last panel is read
// whole. So {data, row_stride} reads a row-major matrix in place, if its width is a multiple of 16.
struct Panels {
  const float* data = nullptr;
  int64_t row_stride = kPanelWidth;
  int64_t panel_stride = kPanelWidth;

  // `column` is a multiple of kPanelWidth.
  Panels from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column / kPanelWidth * panel_stride, row_stride,
            panel_stride};
  }
};

// The number of floats that pack_panels writes.
constexpr int64_t packed_size(int64_t depth, int64_t columns) {
  return depth * round_up(columns, kPanelWidth);
}

// What pack_panels wrote at `data`: an array [ceil(columns / 16), depth, 16], padded with zeros.
constexpr Panels packed_panels(const float* data, int64_t depth) {
  return {data, kPanelWidth, depth * kPanelWidth};
}

// Copies a [depth, columns] matrix into panels. It is fast if either stride is 1.
Panels pack_panels(const Matrix& source, int64_t depth, int64_t columns, float* target);

// One stretch of the summed axis, such as one filter row of a convolution. The offsets are in
// floats from a.data and b.data.
struct Segment {
  int64_t a_offset = 0;
  int64_t b_offset = 0;
  int64_t depth = 0;
};

// Memory that the next product will read: `runs` stretches of `length` floats, `stride` apart.
struct Upcoming {
  const float* data = nullptr;
  int64_t runs = 0;
  int64_t length = 0;
  int64_t stride = 0;
};

// A matrix that lines up with a product's result, and is used just after it. Sizes are in bytes.
struct Companion {
  const char* data;
  int64_t row_stride;
  int64_t width;
};

struct Limits {
  float low = 0;
  float high = 0;
};

// c[rows, columns] = scale * a[rows, depth] @ b[depth, columns] + addend.
//
// All of b is read once for every 6 rows, so it should fit the L2 cache with room to spare: 256 KB
// is good. a is read in place, once. A depth of 64 or more hides the cost of writing c.
struct TileMatmul {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix a;
  Panels b;
  float* c = nullptr;
  int64_t c_stride = 0;
  // Optional. A bias has stride 0; to accumulate, give c and c_stride.
  const float* addend = nullptr;
  int64_t addend_stride = 0;
  float scale = 1;
  // Optional limits of the result. NaN passes through.
  const Limits* limits = nullptr;
  // If there are any, the sum runs over these in place of [0, depth), without leaving registers.
  std::span<const Segment> segments;
  // Optional. It is fetched into the L2 cache bit by bit, behind the arithmetic.
  Upcoming upcoming;
  // Optional. Each tile fetches its own part of these.
  std::span<const Companion> companions;
  // Each element of a and b is two bfloat16: see pairs.h.
  bool pairs = false;
};

void multiply(const TileMatmul& product);
// Whether the processor has a kernel for `pairs`.
bool multiplies_pairs();

}  // namespace ortbridge::kernels
