// The product of quantized rows and one panel of an integer format, on one thread.
//
// Each group of 64 products is summed exactly in integers, and then scaled in float32. A weight is
// stored as its level plus 128, since x86 multiplies unsigned by signed bytes.
//
// Without VNNI, the fast way keeps 16-bit sums, one for each *run*: the 16 places k of a half of
// the group that have the same k % 4 / 2. By the Cauchy-Schwarz inequality they cannot overflow if
// the Euclidean norms of a run's levels keep to the bounds below. The instruction also saturates
// the sum of two neighbouring products, so two neighbouring activations must not add up to more
// than 128.
#pragma once

#include "kernels/gemm/tile.h"
#include "schema/weight_layouts.h"

namespace ortbridge::kernels {

inline constexpr int kMostWeightNorm = 200;
inline constexpr int kMostRowNorm = 163;
static_assert(kMostWeightNorm * kMostRowNorm <= INT16_MAX);
inline constexpr int kLevelOffset = 128;

// One group of one row of the left operand.
struct RowGroup {
  int8_t levels[kGroupDepth];
  float scale;
  // Where the sum starts, to take kLevelOffset out again. Short sums have an int16 for each run,
  // and the others use the first word alone.
  int32_t starts[2];
};
static_assert(sizeof(RowGroup) == kRowGroupWords * sizeof(int32_t));

// A block of weights is [2 halves of 16 columns, 16 steps, 16 columns, 4 neighbours in depth], and
// then a bfloat16 scale for each column. With nibbles, a byte's low half is that of an even step,
// and its high half that of the next.
template <bool kNibbles>
struct WeightBlock {
  static constexpr int64_t kStepBytes = 4 * kPanelWidth;
  static constexpr int64_t kHalfBytes = kGroupDepth * kPanelWidth / (kNibbles ? 2 : 1);
  static constexpr int64_t kScales = 2 * kHalfBytes;
  static constexpr int64_t kBytes = kScales + kGroupColumns * sizeof(uint16_t);

  static constexpr int64_t place(int64_t k, int64_t column) {
    return column / kPanelWidth * kHalfBytes + k / (kNibbles ? 8 : 4) * kStepBytes +
           column % kPanelWidth * 4 + k % 4;
  }
};

// c[rows, columns] = clamp(scale * a @ b + addend + residual), for at most kGroupColumns columns.
struct IntegerTile {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t groups = 0;
  const RowGroup* a = nullptr;  // [rows, groups]
  const uint8_t* b = nullptr;
  // If b holds nibbles, the byte that each stands for. Then there are at most kNibbleRows rows.
  const uint8_t* nibbles = nullptr;
  float* c = nullptr;
  int64_t c_stride = 0;
  float scale = 1;
  // These three are optional. Their column_stride is 1.
  Matrix addend, residual;
  const Limits* limits = nullptr;
  // Fetched into the L2 cache behind the arithmetic.
  std::span<const uint8_t> upcoming;
};

// With more rows, it is faster to turn the nibbles into bytes first.
inline constexpr int64_t kNibbleRows = 8;

struct IntegerKernel {
  // Whether it keeps 16-bit sums, and so needs operands within the bounds above.
  bool short_sums;
  void (*multiply)(const IntegerTile& tile);
};

// The best for this processor. Unless `bounded`, one that takes any levels.
const IntegerKernel& integer_kernel(bool bounded);

// Turns `groups` blocks of nibbles into blocks of bytes.
void unpack_nibbles(const uint8_t* blocks, int64_t groups, const uint8_t* nibbles, uint8_t* target);

}  // namespace ortbridge::kernels
