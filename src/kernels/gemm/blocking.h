// Decides how a matrix product is cut up.
#pragma once

#include <cstdint>

namespace ortbridge::kernels {

// How the right operand is read.
enum class Reading {
  packed,    // It came in panels.
  packing,   // Each block is copied into panels.
  in_place,  // Its rows serve as panels.
  stream,    // It came in panels of a narrow type, which are widened in registers.
  dots,      // By multiply_by_dots.
  rows,      // By multiply_by_rows.
};

struct MatmulSize {
  int64_t batches = 1;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  // The right operand's rows, and not its columns, are contiguous.
  bool row_major = false;
};

// A block of the right operand stays in the L2 cache while a band of rows passes over it. A task is
// a stretch of one band's rows and one block's columns, through all the depth.
struct Blocking {
  int64_t depth = 0;
  int64_t columns = 0;
  int64_t band_rows = 0;
  int64_t task_rows = 0;
};

Blocking choose_blocking(const MatmulSize& size, Reading reading, int team);

}  // namespace ortbridge::kernels
