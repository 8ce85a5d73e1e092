// Rounds attention's weights and their gradients to pairs of bfloat16: see gemm/pairs.h.
#pragma once

#include "kernels/attention/weights.h"

namespace ortbridge::kernels::attention {

// Rounds a block, for a sum along its rows. `pairs` has the same stride, and may be the block.
void pair_columns(const Scores& block, float* pairs);
// The same for a sum down its columns, in place.
void pair_rows(const Scores& block);

}  // namespace ortbridge::kernels::attention
