// Tensors seen as stacks of matrices: [..., rows, columns].
#pragma once

#include <utility>

#include "kernels/core/tensor.h"

namespace ortbridge::kernels {

inline Tensor transposed(Tensor stack) {
  std::swap(stack.shape[-1], stack.shape[-2]);
  std::swap(stack.strides[-1], stack.strides[-2]);
  return stack;
}

inline Dims with_matrix(Dims shape, int64_t rows, int64_t columns) {
  shape[-2] = rows;
  shape[-1] = columns;
  return shape;
}

// Where a matrix starts, counting them in row-major order.
inline int64_t matrix_offset(const Tensor& stack, int64_t index) {
  int64_t offset = 0;
  for (int d = stack.rank() - 3; d >= 0 && index > 0; --d) {
    offset += index % stack.shape[d] * stack.strides[d];
    index /= stack.shape[d];
  }
  return offset;
}

}  // namespace ortbridge::kernels
