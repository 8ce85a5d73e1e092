// Matrix products, for lowerings and definitions.
#pragma once

#include "ir/builder.h"
#include "schema/weight_layouts.h"

namespace ortbridge {

// scale * left @ right + addend, for [..., M, K] and [..., K, N] whose leading axes broadcast.
// `addend` may be absent. 16-bit floats are widened and stay so.
Value matmul(Builder& b, Value left, Value right, Value addend = {}, double scale = 1);

// Whether our kernels take the operands of this product.
bool has_product_kernel(const Node& node);

// The panels of a matrix of constant shape, in its own dtype unless `format` names another.
Value packed_weight(Builder& b, Value matrix, const std::string& format = "");

}  // namespace ortbridge
