// The sizes of this machine's caches, within the limits that the kernels suit.
#pragma once

#include <cstdint>

namespace ortbridge::kernels {

// What one core has of it.
int64_t level_2_bytes();
int64_t last_level_bytes();

// A count that suits an L2 cache of 1 MB, for this one.
inline int64_t per_megabyte_of_level_2(int64_t count) { return count * level_2_bytes() >> 20; }

}  // namespace ortbridge::kernels
