// A whole matmul in integers: cut to fit the cache and shared among the threads. Linear layers and
// convolutions differ only in where its rows come from and where its sums go.
#pragma once

#include "kernels/core/operator.h"
#include "kernels/gemm/integer_tile.h"

namespace ortbridge::kernels {

// Rows [row, row + rows) and likewise columns of the result, in a thread's own memory.
struct Sums {
  int64_t row, column, rows, columns;
  float* data;
  int64_t stride;
};

struct IntegerMatmul {
  // All of the work. Its `a` is unused, and `b` is the first of all the panels.
  IntegerTile whole;
  const IntegerKernel* kernel = nullptr;
  // Gives `count` rows of the left operand. It may write them to `buffer`. So the thread that
  // multiplies some rows has quantized them itself, and they never leave its cache.
  std::function<const RowGroup*(int64_t row, int64_t count, RowGroup* buffer)> rows;
  // If set, it takes each part of the result in the place of `whole.c`. A part starts at a multiple
  // of kGroupDepth columns.
  std::function<void(const Sums&)> finish;
};

void run_integer_matmul(Context& context, const IntegerMatmul& product);

}  // namespace ortbridge::kernels
