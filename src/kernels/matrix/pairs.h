// bfloat16 operands. Two neighbours along the summed axis make one 32-bit element, which is what
// the processor's dot-product instruction takes. All else treats such a pair as a float32.
#pragma once

#include "kernels/operator.h"

namespace ortbridge::kernels {

// Whether the processor, and the chosen SIMD target, can run TileProduct::pairs.
bool multiplies_pairs();

// `matrices` with pairs along `axis`, which is -1 or -2, padded with a zero if its size is odd. It
// is copied to scratch memory unless the pairs already lie side by side.
Tensor paired(Context& context, const Tensor& matrices, int axis);

// A dense float32 copy in scratch memory.
Tensor widened(Context& context, const Tensor& tensor);

}  // namespace ortbridge::kernels
