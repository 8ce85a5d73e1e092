// 8 bits a weight, and a scale for each 64: 8.25 bits in all.
#include <cmath>

#include "kernels/gemm/formats/integer_format.h"

namespace ortbridge::kernels {
namespace {

// The finest scale that keeps within the bounds.
ColumnGroup round_group(const float* x) {
  float peaks[4] = {};
  for (int k = 0; k < kGroupDepth; k += 4) {
    for (int i = 0; i < 4; ++i) peaks[i] = std::max(peaks[i], std::abs(x[k + i]));
  }
  ColumnGroup group{.scale = std::max(std::sqrt(run_energy(x)) / (kMostWeightNorm - 0.5F),
                                      std::ranges::max(peaks) / 127)};
  float levels[kGroupDepth];
  for (;; group.scale *= 1.001F) {
    group.scale = bfloat16_outwards(group.scale);
    const float inverse = 1 / group.scale;
    // Adding 1.5 * 2^23 rounds. The library's function would be a call.
    for (int k = 0; k < kGroupDepth; ++k) levels[k] = (x[k] * inverse + 12582912.0F) - 12582912.0F;
    if (keeps_to_bounds(levels)) break;
  }
  for (int k = 0; k < kGroupDepth; ++k) group.codes[k] = static_cast<int>(levels[k]) + kLevelOffset;
  return group;
}

struct Int8 : QuantizingFormat {
  using QuantizingFormat::QuantizingFormat;

  void pack(Context& context, const Tensor& weight, const Tensor& panels) const override {
    round_groups(context, weight, panels, round_group);
  }
};

const RegisterFormat<Int8> kInt8("int8");

}  // namespace
}  // namespace ortbridge::kernels
