// Turns a convolution of bfloat16 operands into one of 32-bit elements. Where the processor
// multiplies pairs (matrix/pairs.h), that halves the summed axis. Elsewhere they become float32.
#pragma once

#include "kernels/image/convolution/problem.h"

namespace ortbridge::kernels {

// A pair is two neighbouring input channels.
Convolution paired_by_channel(Context& context, Convolution problem);
// For the weight gradient. A pair is the same element of two samples.
Convolution paired_by_sample(Context& context, Convolution problem);

}  // namespace ortbridge::kernels
