// A whole batched matrix product: cut to fit the cache and shared among the threads.
#pragma once

#include "kernels/operator.h"

namespace ortbridge::kernels {

// c = scale * a @ b + addend. The operands have the same leading axes as c.
struct Product {
  Tensor a;  // [..., rows, depth]
  // [..., depth, columns], or if `packed` the dense panels of one matrix.
  Tensor b;
  bool packed = false;
  Tensor c;  // [..., rows, columns], dense.
  // Optional, and of c's shape. Its last axis has stride 1. It may be c itself.
  const Tensor* addend = nullptr;
  float scale = 1;
};

void run_product(Context& context, const Product& product);

}  // namespace ortbridge::kernels
