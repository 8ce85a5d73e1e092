#include "kernels/core/rectangle.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/core/rectangle.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// Interleaving the two halves of the list of rows log2(lanes) times transposes it.
template <class D, class T>
void transpose_square(D d, const T* from, int64_t from_stride, T* to, int64_t to_stride) {
  constexpr int kLanes = hn::MaxLanes(D());
  hn::Vec<D> rows[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) rows[i] = hn::LoadU(d, from + i * from_stride);
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    hn::Vec<D> next[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      next[2 * i] = hn::InterleaveWholeLower(d, rows[i], rows[i + kLanes / 2]);
      next[2 * i + 1] = hn::InterleaveWholeUpper(d, rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = next[i];
  }
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) hn::StoreU(rows[i], d, to + i * to_stride);
}

// The planes of an RGB image, to its pixels. Gives how many it did.
int64_t interleave_three(int64_t count, const uint32_t* from, int64_t stride, uint32_t* to) {
  const hn::CappedTag<uint32_t, 16> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    hn::StoreInterleaved3(hn::LoadU(d, from + i), hn::LoadU(d, from + stride + i),
                          hn::LoadU(d, from + 2 * stride + i), d, to + 3 * i);
  }
  return i;
}

template <class T>
void interleave_two(int64_t count, const void* even, const void* odd, void* pairs) {
  const hn::CappedTag<T, 16> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const T *first = static_cast<const T*>(even), *second = static_cast<const T*>(odd);
  T* to = static_cast<T*>(pairs);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes)
    hn::StoreInterleaved2(hn::LoadU(d, first + i), hn::LoadU(d, second + i), d, to + 2 * i);
  for (; i < count; ++i) to[2 * i] = first[i], to[2 * i + 1] = second[i];
}

// The last vector of a row overlaps the one before it, so there is no tail.
template <class T>
bool copy_with_vectors(int64_t rows, int64_t columns, const T* from, int64_t row_stride,
                       int64_t column_stride, T* to, int64_t to_stride) {
  const hn::CappedTag<T, 16> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const int64_t last = columns - kLanes;
  if (last < 0) {
    // Only with masks is a part of a vector as cheap as a whole one.
    if (HWY_TARGET != HWY_AVX3 || column_stride != 1 || 2 * columns < kLanes) return false;
    for (int64_t i = 0; i < rows; ++i, from += row_stride, to += to_stride)
      hn::StoreN(hn::LoadN(d, from, columns), d, to, columns);
    return true;
  }
  if (column_stride == 0) {
    for (int64_t i = 0; i < rows; ++i, from += row_stride, to += to_stride) {
      const auto repeated = hn::Set(d, *from);
      for (int64_t j = 0; j < last; j += kLanes) hn::StoreU(repeated, d, to + j);
      hn::StoreU(repeated, d, to + last);
    }
  } else if (column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i, from += row_stride, to += to_stride) {
      for (int64_t j = 0; j < last; j += kLanes) hn::StoreU(hn::LoadU(d, from + j), d, to + j);
      hn::StoreU(hn::LoadU(d, from + last), d, to + last);
    }
  } else if (column_stride == -1) {
    for (int64_t i = 0; i < rows; ++i, from += row_stride, to += to_stride) {
      for (int64_t column = 0; column < columns; column += kLanes) {
        const int64_t j = std::min(column, last);
        hn::StoreU(hn::Reverse(d, hn::LoadU(d, from - j - (kLanes - 1))), d, to + j);
      }
    }
  } else if (row_stride == 1 && rows >= kLanes) {
    for (int64_t row = 0; row < rows; row += kLanes) {
      const int64_t i = std::min(row, rows - kLanes);
      for (int64_t column = 0; column < columns; column += kLanes) {
        const int64_t j = std::min(column, last);
        transpose_square(d, from + i + j * column_stride, column_stride, to + i * to_stride + j,
                         to_stride);
      }
    }
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

template <class T>
void copy_elements(int64_t rows, int64_t columns, Rectangle from, Rectangle to) {
  const T* source = static_cast<T*>(from.data) + from.offset;
  T* target = static_cast<T*>(to.data) + to.offset;
  if (to.column_stride == 1 &&
      ORTBRIDGE_DISPATCH(copy_with_vectors<T>)(rows, columns, source, from.row_stride,
                                               from.column_stride, target, to.row_stride)) {
    return;
  }
  if constexpr (sizeof(T) == sizeof(uint32_t)) {
    if (columns == 3 && from.row_stride == 1 && to.row_stride == 3 && to.column_stride == 1) {
      const int64_t done =
          ORTBRIDGE_DISPATCH(interleave_three)(rows, source, from.column_stride, target);
      rows -= done, source += done, target += 3 * done;
    }
  }
  if (columns < 8 && rows > columns) {
    std::swap(rows, columns);
    std::swap(from.row_stride, from.column_stride);
    std::swap(to.row_stride, to.column_stride);
  }
  for (int64_t i = 0; i < rows; ++i, source += from.row_stride, target += to.row_stride) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < columns; ++j) {
      std::memcpy(target + j * to.column_stride, source + j * from.column_stride, sizeof(T));
    }
  }
}

}  // namespace

void alternate(int64_t count, size_t width, const void* even, const void* odd, void* pairs) {
  if (width == 4) return ORTBRIDGE_DISPATCH(interleave_two<uint32_t>)(count, even, odd, pairs);
  ORTBRIDGE_DISPATCH(interleave_two<uint64_t>)(count, even, odd, pairs);
}

void copy_rectangle(int64_t rows, int64_t columns, size_t width, const Rectangle& from,
                    const Rectangle& to) {
  constexpr int64_t kLongRowBytes = 512;
  if (from.column_stride == 1 && to.column_stride == 1 &&
      (rows == 1 || columns * width >= kLongRowBytes)) {
    for (int64_t i = 0; i < rows; ++i) {
      std::memcpy(to.from(i, 0).start(width), from.from(i, 0).start(width), columns * width);
    }
    return;
  }
  switch (width) {
    case 1:
      return copy_elements<uint8_t>(rows, columns, from, to);
    case 2:
      return copy_elements<uint16_t>(rows, columns, from, to);
    case 4:
      return copy_elements<uint32_t>(rows, columns, from, to);
    default:
      return copy_elements<uint64_t>(rows, columns, from, to);
  }
}

}  // namespace ortbridge::kernels
#endif
