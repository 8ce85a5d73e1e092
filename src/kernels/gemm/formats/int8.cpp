// 8 bits a weight, and a scale for each 64: 8.25 bits in all.
#include <cmath>

#include "kernels/gemm/formats/integer_format.h"

namespace ortbridge::kernels {
namespace {

class Int8 : public QuantizingFormat {
 public:
  using QuantizingFormat::QuantizingFormat;

 private:
  // The finest scale that keeps within the bounds.
  ColumnGroup quantize(const float* x) const override {
    float squares[4] = {}, peaks[4] = {};
    for (int k = 0; k < kGroupDepth; k += 4) {
      for (int i = 0; i < 4; ++i) {
        squares[i] += x[k + i] * x[k + i];
        peaks[i] = std::max(peaks[i], std::abs(x[k + i]));
      }
    }
    const float norm = std::sqrt(std::max(squares[0] + squares[1], squares[2] + squares[3]));
    ColumnGroup group{.scale = std::max(norm / (kMostNorm - 0.5F), std::ranges::max(peaks) / 127)};
    for (;; group.scale *= 1.001F) {
      group.scale = bfloat16_outwards(group.scale);
      const float inverse = 1 / group.scale;
      for (int k = 0; k < kGroupDepth; ++k)
        group.codes[k] = nearest_integer(x[k] * inverse) + kLevelOffset;
      if (is_bounded(group)) return group;
    }
  }
};

const RegisterFormat<Int8> kInt8("int8");

}  // namespace
}  // namespace ortbridge::kernels
