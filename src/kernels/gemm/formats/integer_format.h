// What the formats share that are multiplied in integers: the blocks of integer_tile.h.
#pragma once

#include "kernels/gemm/formats/format.h"
#include "kernels/gemm/integer_matmul.h"

namespace ortbridge::kernels {

// One group of one column, as a block holds it.
struct ColumnGroup {
  // A level plus kLevelOffset, or a nibble.
  uint8_t codes[kGroupDepth];
  // A bfloat16.
  float scale;
};

class IntegerFormat : public WeightFormat {
 public:
  // `nibbles` is as IntegerTile's.
  explicit IntegerFormat(const WeightLayout& layout, const uint8_t* nibbles = nullptr)
      : WeightFormat(layout), nibbles(nibbles) {}

  void pack(Context& context, const Tensor& weight, const Tensor& panels) const override;

  const uint8_t* const nibbles;

 protected:
  // `weights` is one group, which it may overwrite.
  virtual ColumnGroup encode(void* weights) const = 0;
  // All but where the rows come from.
  IntegerMatmul describe(const Matmul& product, const IntegerKernel& kernel) const;
};

// Takes float32 on both sides. Both are rotated (quantize_rows.h), and their levels keep within the
// bounds of short sums.
class QuantizingFormat : public IntegerFormat {
 public:
  using IntegerFormat::IntegerFormat;

  void multiply(Context& context, Matmul& product, std::span<char>& workspace) const override;
  // The weights that a column of the dense `panels` stands for.
  void read_column(const Tensor& panels, int64_t column, int64_t depth, float* target) const;

 protected:
  // `weights` are rotated, and scaled by a power of two so that the largest lies in [1, 2).
  virtual ColumnGroup quantize(const float* weights) const = 0;
  // Whether levels of these codes keep within kMostNorm.
  bool is_bounded(const ColumnGroup& group) const;

 private:
  ColumnGroup encode(void* weights) const override;
  int level_of(uint8_t code) const { return (nibbles ? nibbles[code] : code) - kLevelOffset; }
};

// The one that the attribute `format` names. Throws if it names none, or another kind.
const QuantizingFormat& quantizing_format(const AttributeReader& attributes);

// To a bfloat16: the nearest, or the next that is no smaller in size.
float nearest_bfloat16(float x);
float bfloat16_outwards(float x);

// To the nearest whole number, if it is below 2^22. The library's function would be a call.
inline int nearest_integer(float x) {
  constexpr float kShift = 12582912;
  return static_cast<int>((x + kShift) - kShift);
}

}  // namespace ortbridge::kernels
