// A rectangle of elements, which is what one thread works on at a time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ortbridge::kernels {

// Element (i, j) is data[offset + i * row_stride + j * column_stride].
struct Rectangle {
  void* data;
  int64_t row_stride;
  int64_t column_stride;
  int64_t offset;

  Rectangle from(int64_t row, int64_t column) const {
    return {data, row_stride, column_stride, offset + row * row_stride + column * column_stride};
  }
  char* start(size_t width) const {
    return static_cast<char*>(data) + offset * static_cast<int64_t>(width);
  }
};

// A window to read, or to write, at `data`.
inline Rectangle rectangle_at(const void* data, int64_t row_stride, int64_t column_stride = 1) {
  return {const_cast<void*>(data), row_stride, column_stride, 0};
}

// Copies elements of `width` bytes between windows that do not overlap. Rows, reversed rows,
// transposes and repeated elements are copied with vectors.
void copy_rectangle(int64_t rows, int64_t columns, size_t width, const Rectangle& from,
                    const Rectangle& to);

// Makes pairs of two rows whose elements have 4 or 8 bytes.
void alternate(int64_t count, size_t width, const void* even, const void* odd, void* pairs);

}  // namespace ortbridge::kernels
