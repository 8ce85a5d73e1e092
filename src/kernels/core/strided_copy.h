#pragma once

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

// Copies between two tensors of one shape and dtype, with any strides, that do not overlap.
void copy(Context& context, const Tensor& from, const Tensor& to);

}  // namespace ortbridge::kernels
