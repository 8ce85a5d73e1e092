// A whole batched matrix product: cut to fit the cache and shared among the threads.
#pragma once

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

class Epilogue;

// c = scale * a @ b + addend. The operands have the same leading axes as c.
struct Matmul {
  Tensor a;  // [..., rows, depth]
  // [..., depth, columns], or if `packed` the dense panels of one matrix.
  Tensor b;
  bool packed = false;
  // [..., rows, columns], dense. With an epilogue its data may be null.
  Tensor c;
  // Optional, and of c's shape. Its last axis has stride 1. It may be c itself.
  const Tensor* addend = nullptr;
  float scale = 1;
  // a and b hold the pairs of pairs.h.
  bool pairs = false;
  const Epilogue* epilogue = nullptr;
};

// `workspace` is scratch memory that products in turn share. It starts empty, and grows.
void run_matmul(Context& context, const Matmul& product, std::span<char>& workspace);

}  // namespace ortbridge::kernels
