// Matrix products that read the right operand where it lies, for when its panels would be used too
// few times to repay their packing. Both are `multiply` with `b` in place of product.b.
#pragma once

#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

// Each element is one dot product. The summed axis of both operands has stride 1.
void multiply_by_dots(const TileMatmul& product, const Matrix& b);

// Rows of b, which are contiguous, are scaled and added to c. All of c should fit the L1 cache. Not
// for pairs.
void multiply_by_rows(const TileMatmul& product, const Matrix& b);

}  // namespace ortbridge::kernels
