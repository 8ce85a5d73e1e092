#pragma once

#include <cstdint>

namespace ortbridge {

// The right operand of a product is read, and packed weights are stored, in panels of this many
// columns, on every SIMD target.
inline constexpr int64_t kPanelWidth = 16;

}  // namespace ortbridge
