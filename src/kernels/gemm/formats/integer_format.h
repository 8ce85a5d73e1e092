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

  const uint8_t* const nibbles;

 protected:
  // `pack`, where `encode` takes one group of `weight`'s dtype, and may overwrite it.
  void pack_groups(Context& context, const Tensor& weight, const Tensor& panels,
                   const std::function<ColumnGroup(void*)>& encode) const;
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
  virtual void read_column(const Tensor& panels, int64_t column, int64_t depth,
                           float* target) const;
  // If the panels also hold their own rounding error: the same work with that for its weights.
  virtual std::optional<IntegerTile> refinement(IntegerTile /*whole*/) const { return {}; }

 protected:
  // `pack`, where `round` takes one group. That is rotated, and scaled by a power of two so that
  // the largest weight lies in [1, 2).
  void round_groups(Context& context, const Tensor& weight, const Tensor& panels,
                    ColumnGroup (*round)(const float*)) const;

 private:
  int level_of(uint8_t code) const { return (nibbles ? nibbles[code] : code) - kLevelOffset; }
};

// These throw unless the name, or the attribute `format`, is that of such a format.
const QuantizingFormat& quantizing_format(std::string_view name);
inline const QuantizingFormat& quantizing_format(const AttributeReader& attributes) {
  return quantizing_format(attributes.text("format").value_or(""));
}

// The square of the largest norm of a group's runs.
inline float run_energy(const float* x) {
  float most = 0;
  for (int half = 0; half < 2; ++half, x += kGroupDepth / 2) {
    float squares[4] = {};
    for (int k = 0; k < kGroupDepth / 2; k += 4) {
      for (int i = 0; i < 4; ++i) squares[i] += x[k + i] * x[k + i];
    }
    most = std::max({most, squares[0] + squares[1], squares[2] + squares[3]});
  }
  return most;
}

inline bool keeps_to_bounds(const float* levels) {
  return run_energy(levels) <= kMostWeightNorm * kMostWeightNorm;
}

// To a bfloat16: the nearest, or the next that is no smaller in size.
float nearest_bfloat16(float x);
float bfloat16_outwards(float x);

}  // namespace ortbridge::kernels
