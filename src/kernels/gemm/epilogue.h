// Elementwise steps that follow a matrix product, run on each part of it while that is in cache.
#pragma once

#include "kernels/core/operator.h"
#include "kernels/elementwise/program.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

// One call's operands for a program. Input `product_input` of the program is the product, and the
// others are the node's inputs from `first_input` on. The program's outputs are the node's.
class Epilogue {
 public:
  // Allocates the outputs. But `in_place`, the one output is written over the product.
  Epilogue(Context& context, const pointwise::Program& program, int64_t product_input,
           int first_input, const Dims& shape, bool in_place = false);

  // An output that may hold the product meanwhile, or null.
  float* room_for_product() const { return room_; }
  // `product` holds the part from (row, column) on, in the room or elsewhere. Its rows are every
  // `row_step`th of the result's.
  void run(int64_t row, int64_t column, int64_t rows, int64_t columns, const Rectangle& product,
           int64_t row_step = 1) const;

  // The large operands from (row, column) on, which are worth fetching while the product is made.
  // `room` holds them.
  using Companions = std::array<Companion, 4>;
  std::span<const Companion> companions(int64_t row, int64_t column, Companions& room) const;

 private:
  static constexpr int kMostWindows = 40;
  const pointwise::Program& program_;
  int64_t product_input_;
  bool in_place_;
  int count_ = 0;
  Rectangle windows_[kMostWindows];
  float* room_ = nullptr;
};

}  // namespace ortbridge::kernels
