// bfloat16 operands. Two neighbours along the summed axis make one 32-bit element, which is what
// the processor's dot-product instruction takes. All else treats such a pair as a float32.
#pragma once

#include "kernels/core/operator.h"
#include "kernels/core/rectangle.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

// What a product's operands must be: bfloat16 if input 0 is, or else float32.
DType operand_dtype(const Context& context);

// `matrices` with pairs along `axis`, which is -1 or -2, padded with a zero if its size is odd. It
// is copied to scratch memory unless the pairs already lie side by side.
Tensor paired(Context& context, const Tensor& matrices, int axis);

// pairs[i] = (low[i * step], high[i * step]). A null `high` stands for zeros.
void interleave(const uint16_t* low, const uint16_t* high, int64_t step, int64_t count,
                uint32_t* pairs);

// Panels for a sum over the rows of `source`, which are contiguous.
Panels pack_paired_rows(const MatrixOf<uint16_t>& source, int64_t rows, int64_t columns,
                        float* target);
// The numbers in a matrix of pairs that lie along its contiguous rows.
inline MatrixOf<uint16_t> numbers_in(const Matrix& pairs) {
  return {reinterpret_cast<const uint16_t*>(pairs.data), 2 * pairs.row_stride};
}

// Rounds a float32 matrix of an even width to dense rows of pairs.
void round_to_pairs(const Matrix& source, int64_t rows, int64_t columns, float* target);

// Copies bfloat16 to float32, with any strides.
void widen_window(int64_t rows, int64_t columns, const Rectangle& from, const Rectangle& to);
// A dense float32 copy of a bfloat16 tensor, in scratch memory.
Tensor widened(Context& context, const Tensor& tensor);

}  // namespace ortbridge::kernels
