// One primitive, applied to one tile.
#pragma once

#include <cstdint>

#include "kernels/core/rectangle.h"
#include "kernels/core/simd.h"
#include "schema/dtype.h"
#include "schema/primitives.h"

namespace ortbridge::kernels::pointwise {

// No step reads more elements at once.
inline constexpr int64_t kSplatLanes = 16;

// A tile's elements. Either each row is dense, or it is one number that is stored kSplatLanes
// times over. So one loop serves tensors, scalars and columns.
struct Rows {
  const void* data;
  int64_t stride;
  int64_t advance;  // 1 if the rows are dense, or else 0.

  template <class T>
  const T* row(int64_t i) const {
    return static_cast<const T*>(data) + i * stride;
  }
};

struct Tile {
  int64_t rows;
  int64_t columns;
  void* result;
  int64_t result_stride;
  Rows operands[3];

  template <class T>
  T* result_row(int64_t i) const {
    return static_cast<T*>(result) + i * result_stride;
  }
};

using Step = void (*)(const Tile&);

// `from` is the dtype of the last operand, and `to` the result's. Null if there is no such step.
// Every step has a scalar form, which defines it; the common ones also have a vector form.
Step scalar_step(Primitive primitive, DType from, DType to);
Step vector_step(Simd target, Primitive primitive, DType from, DType to);

// Fills a float32 tile with uniform numbers or, unless `drop_rate` is negative, dropout's factors.
void fill_random(const Tile& tile, int64_t seed, const Rectangle& positions, double drop_rate);

}  // namespace ortbridge::kernels::pointwise
