// A float32 TileMatmul for Arm's SVE, at any length of its vectors.
#pragma once

#include "kernels/gemm/tile.h"

#if defined(__aarch64__) && defined(__linux__)
#define ORTBRIDGE_HAS_SVE_TILE
namespace ortbridge::kernels {

void multiply_sve_tiles(const TileMatmul& product);

}  // namespace ortbridge::kernels
#endif
