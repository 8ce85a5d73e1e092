#pragma once

#include <cstdint>

namespace ortbridge {

// Whether a convolution's groups, each of which makes `columns` channels from `depth`, are so small
// that several share a vector. Its weights are then packed as those of a single group.
constexpr bool is_depthwise(int64_t groups, int64_t columns, int64_t depth) {
  return groups > 1 && depth >= 1 && depth <= columns && 8 % columns == 0;
}

}  // namespace ortbridge
