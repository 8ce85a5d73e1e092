#pragma once

#include "ir/builder.h"

namespace ortbridge {

// A buffer of its own with the elements of `x`, which may be any view. For the native dialect.
Value dense_copy(Builder& b, Value x);
// Whether dense_copy made the node.
bool is_copy(const Node& node);

}  // namespace ortbridge
