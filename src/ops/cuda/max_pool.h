#pragma once

#include "ops/registry.h"

namespace ortbridge {

// A max pool of 16-bit images, or its gradient, by our kernel for a GPU. PyTorch's reads such
// images a channel at a time. Nothing for any other call.
Values max_pool_on_gpu(Builder& b, const Call& call);

}  // namespace ortbridge
