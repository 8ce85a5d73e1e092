// Softmax for other lowerings to build on. 16-bit floats are widened and stay so.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

// The node "ortbridge.Softmax", along its last axis. With `safe`, which is also its attribute, a
// row of nothing but -inf gives zeros.
Value softmax(Builder& b, Value x, int axis = -1, bool safe = false);
// The node "ortbridge.SoftmaxGrad", where y is the softmax's result.
Value softmax_gradient(Builder& b, Value dy, Value y, int axis = -1);

}  // namespace ortbridge
