// 4 bits a weight, and a scale for each 64: 4.25 bits in all.
//
// Rotated weights are close to normally distributed, so the 16 levels lie closer near zero. They
// are not symmetric, which makes the scale's sign one more choice for the search. They came from
// Lloyd's algorithm on normal samples, with that search as its first step.
#include <cmath>
#include <numeric>

#include "kernels/gemm/formats/integer_format.h"

namespace ortbridge::kernels {
namespace {

constexpr int kLevels[] = {-61, -48, -38, -29, -22, -15, -8, -2, 5, 11, 17, 24, 31, 40, 51, 68};
// The levels suit weights with this root mean square.
constexpr float kSpread = 24;

constexpr auto kBytes = [] {
  std::array<uint8_t, 16> bytes{};
  for (int i = 0; i < 16; ++i) bytes[i] = kLevels[i] + kLevelOffset;
  return bytes;
}();

// Rotated or not, no weight is more than 8 times its group's root mean square.
constexpr int kReach = 512;
// By twice a value, rounded down, plus kReach: the nearest level. Midpoints are whole or halves.
constexpr auto kNearest = [] {
  std::array<uint8_t, 2 * kReach> codes{};
  for (int i = 0, code = 0; i < 2 * kReach; ++i) {
    if (code < 15 && i - kReach >= kLevels[code] + kLevels[code + 1]) ++code;
    codes[i] = code;
  }
  return codes;
}();

class Int4 : public QuantizingFormat {
 public:
  explicit Int4(const WeightLayout& layout) : QuantizingFormat(layout, kBytes.data()) {}

 private:
  struct Fit {
    ColumnGroup group;
    // How much of the weights' sum of squares it explains.
    float gain = -1;
  };

  // The levels nearest to x * factor, and the scale that then fits best.
  static Fit fit(const float* x, float factor) {
    int places[kGroupDepth];
    for (int k = 0; k < kGroupDepth; ++k) places[k] = static_cast<int>(x[k] * 2 * factor + kReach);
    Fit result;
    float levels[kGroupDepth];
    for (int k = 0; k < kGroupDepth; ++k) {
      result.group.codes[k] = kNearest[places[k]];
      levels[k] = kLevels[result.group.codes[k]];
    }
    const float along = dot(x, levels);
    result.group.scale = along / dot(levels, levels);
    result.gain = along * result.group.scale;
    return result;
  }

  static float dot(const float* x, const float* y) {
    float sums[8] = {};
    for (int k = 0; k < kGroupDepth; k += 8) {
      for (int i = 0; i < 8; ++i) sums[i] += x[k + i] * y[k + i];
    }
    return std::reduce(std::begin(sums), std::end(sums));
  }

  ColumnGroup quantize(const float* x) const override {
    const float usual = kSpread / std::sqrt(dot(x, x) / kGroupDepth);
    Fit best;
    const auto consider = [&](float factor) {
      const Fit found = fit(x, factor);
      if (found.gain > best.gain && is_bounded(found.group)) best = found;
    };
    for (const float share : {0.82F, 0.87F, 0.92F, 0.97F, 1.02F, 1.08F, 1.15F}) {
      consider(usual * share);
      consider(-usual * share);
    }
    // One run holds nearly all of the weight.
    for (float share = 0.75F; best.gain < 0; share *= 0.9F) consider(usual * share);
    best.group.scale = nearest_bfloat16(best.group.scale);
    return best.group;
  }
};

const RegisterFormat<Int4> kInt4("int4");

}  // namespace
}  // namespace ortbridge::kernels
