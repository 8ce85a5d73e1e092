#pragma once

#include "ir/builder.h"

namespace ortbridge {

// For sorted [..., n] and [..., m], both float32, float64 or int64: how many elements of each
// sequence are below each value or, with `right`, not above it.
Value search_sorted(Builder& b, Value sequences, Value values, bool right);

}  // namespace ortbridge
