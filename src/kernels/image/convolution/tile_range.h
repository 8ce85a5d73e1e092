// Winograd's transforms mix the 6 x 6 pixels of a tile, so each output's rounding error follows the
// largest of them, and not just those that it reads.
#pragma once

#include "kernels/image/image.h"

namespace ortbridge::kernels::winograd {

inline constexpr float kWidestRange = 256;

// Whether, in each tile, no value is more than kWidestRange times the largest in any of the tile's
// 3 x 3 windows. There are `windows` of them, and the first starts `shift` before the image.
bool has_narrow_tiles(Context& context, const Image& image, const Axes& windows, const Axes& shift);

}  // namespace ortbridge::kernels::winograd
