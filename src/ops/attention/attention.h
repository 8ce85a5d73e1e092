// Attention, for passes to build on. kernels/attention/problem.h describes the operands and
// attributes.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

struct AttentionOperands {
  Value query, key, value;
  Value mask, seed;  // Optional.
};

// The weighted values [B, H, L, E].
Value attention(Builder& b, const AttentionOperands& operands, const Attributes& attributes);

}  // namespace ortbridge
