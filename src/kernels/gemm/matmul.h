// A whole batched matrix product: cut to fit the cache and shared among the threads.
#pragma once

#include "kernels/core/operator.h"
#include "kernels/core/rectangle.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

class Epilogue;

// c = scale * a @ b + addend.
struct Matmul {
  Tensor a;  // [..., rows, depth], whose leading axes broadcast to c's.
  // [..., depth, columns] likewise, or if `packed` the dense panels of one matrix.
  Tensor b;
  bool packed = false;
  // [..., rows, columns], dense. With an epilogue or `quantized` its data may be null.
  Tensor c;
  // Of c's shape. Its last axis has stride 1. It may be c itself.
  std::optional<Tensor> addend;
  float scale = 1;
  // a holds the pairs of pairs.h. So does b, unless it is still bfloat16, with contiguous rows. It
  // is then paired as it is packed.
  bool pairs = false;
  const Epilogue* epilogue = nullptr;
  // Only for an integer format: where the result goes in the place of c, as the next one reads it.
  void* quantized = nullptr;
};

// How the float32 kernels read a right operand of one element type. In each, `b` starts at the part
// to be read.
struct Readers {
  // As pack_panels.
  void (*to_panels)(const Rectangle& b, int64_t depth, int64_t columns, float* target);
  // As few_rows.h.
  void (*dots)(const TileMatmul& tile, const Rectangle& b);
  void (*rows)(const TileMatmul& tile, const Rectangle& b);
  // These two are null for float32. They read packed weights, whose `column_stride` is that of the
  // panels: into float32 panels, or straight into the sums.
  void (*unpack)(const Rectangle& b, int64_t depth, int64_t columns, float* target) = nullptr;
  void (*stream)(const TileMatmul& tile, const Rectangle& b) = nullptr;
};

// a is float32. `workspace` is scratch memory that matmuls in turn share. It starts empty, and
// grows.
void run_matmul(Context& context, Matmul& product, const Readers& readers,
                std::span<char>& workspace);

}  // namespace ortbridge::kernels
