#pragma once

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

// Along the last axis of float32, added up in float64. `y` is dense, and not empty.
void running_sums(Context& context, const Tensor& x, const Tensor& y);

}  // namespace ortbridge::kernels
