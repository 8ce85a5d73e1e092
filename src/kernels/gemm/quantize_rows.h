// Turns activations into the left operand of an IntegerTile.
//
// Each group of 64 is first rotated, by a Hadamard matrix with fixed random signs, and so are the
// weights. That leaves their products as they were, but spreads an outlier over its group, whose
// other values it would have rounded to nothing.
#pragma once

#include "kernels/gemm/integer_tile.h"

namespace ortbridge::kernels {

// Rotates one group in place, or back.
void rotate(float* group);
void rotate_back(float* group);

// The rows of `source` are contiguous, and those of `target` are `target_stride` groups apart. The
// last group is padded with zeros. A group with a NaN or an infinity gets a scale of NaN.
// `mean`, if given, is taken from each row first. It is a whole number of groups long.
void quantize_rows(const Matrix& source, int64_t rows, int64_t depth, const IntegerKernel& reader,
                   RowGroup* target, int64_t target_stride, const float* mean = nullptr);
// The 64 values that a group stands for.
void dequantize(const RowGroup& group, float* target);

}  // namespace ortbridge::kernels
