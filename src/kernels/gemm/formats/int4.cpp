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
constexpr auto kNearestLevels = [] {
  std::array<float, 2 * kReach> levels{};
  for (int i = 0; i < 2 * kReach; ++i) levels[i] = kLevels[kNearest[i]];
  return levels;
}();

float dot(const float* x, const float* y) {
  float sums[4] = {};
  for (int k = 0; k < kGroupDepth; k += 4) {
    for (int i = 0; i < 4; ++i) sums[i] += x[k + i] * y[k + i];
  }
  return std::reduce(std::begin(sums), std::end(sums));
}

// For each of several factors: the levels nearest to x times it, with the scale that fits those
// best. The one wins that explains most of the weights' sum of squares.
ColumnGroup round_group(const float* x) {
  ColumnGroup best, group;
  float most = -1;
  const auto consider = [&](float factor) {
    int places[kGroupDepth];
    float levels[kGroupDepth];
    for (int k = 0; k < kGroupDepth; ++k) places[k] = static_cast<int>(x[k] * 2 * factor + kReach);
    for (int k = 0; k < kGroupDepth; ++k) levels[k] = kNearestLevels[places[k]];
    const float along = dot(x, levels);
    group.scale = along / dot(levels, levels);
    if (along * group.scale <= most || !keeps_to_bounds(levels)) return;
    most = along * group.scale;
    for (int k = 0; k < kGroupDepth; ++k) group.codes[k] = kNearest[places[k]];
    best = group;
  };
  const float usual = kSpread / std::sqrt(dot(x, x) / kGroupDepth);
  for (const float share : {0.97F, 1.02F, 0.92F, 1.08F, 0.87F, 1.15F, 0.82F}) {
    consider(usual * share);
    consider(-usual * share);
  }
  // One run holds nearly all of the weight.
  for (int step = 1; most < 0; ++step) consider(usual * 0.82F / (1 + 0.1F * step));
  best.scale = nearest_bfloat16(best.scale);
  return best;
}

struct Int4 : QuantizingFormat {
  explicit Int4(const WeightLayout& layout) : QuantizingFormat(layout, kBytes.data()) {}

  void pack(Context& context, const Tensor& weight, const Tensor& panels) const override {
    round_groups(context, weight, panels, round_group);
  }
};

const RegisterFormat<Int4> kInt4("int4");

}  // namespace
}  // namespace ortbridge::kernels
