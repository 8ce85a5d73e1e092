// The quick way to the few largest or smallest floats of a long row.
#pragma once

#include <cstdint>
#include <span>

namespace ortbridge::kernels {

// Fills `places`, the best first. It gives up, with false, where the order among equal values or
// NaN would matter, and if too many are wanted.
bool find_top_floats(std::span<const float> row, bool largest, std::span<int64_t> places);

}  // namespace ortbridge::kernels
