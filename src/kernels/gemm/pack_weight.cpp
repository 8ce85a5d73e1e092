// PackWeight(b [K, N]) gives the panels of tile.h, padded with zeros: [ceil(N / 16), K, 16], or for
// bfloat16 [ceil(N / 16), ceil(K / 2), 32], where neighbours along K lie side by side.
#include <algorithm>

#include "kernels/core/operator.h"
#include "kernels/gemm/pairs.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {
namespace {

class PackWeight : public Kernel {
 public:
  explicit PackWeight(const AttributeReader&) {}

  void run(Context& context) const override {
    const Tensor& weight = context.input(0, operand_dtype(context), 2);
    const bool pairs = weight.dtype == DType::bfloat16;
    const int64_t depth = ceil_div(weight.shape[0], pairs ? 2 : 1);
    const int64_t columns = weight.shape[1];
    const int64_t count = ceil_div(columns, kPanelWidth);
    const Tensor panels =
        context.output(0, weight.dtype, {count, depth, kPanelWidth * (pairs ? 2 : 1)});
    if (panels.numel() == 0) return;
    const Tensor b = pairs ? paired(context, weight, -2) : weight;
    const Matrix source{b.as<float>(), b.strides[0], b.strides[1]};
    context.parallel_ranges(count, depth * kPanelWidth, [&](int64_t begin, int64_t end, int) {
      const int64_t first = begin * kPanelWidth;
      pack_panels(source.from(0, first), depth, std::min(end * kPanelWidth, columns) - first,
                  panels.as<float>() + first * depth);
    });
  }
};

const Register<PackWeight> kPackWeight("PackWeight");

}  // namespace
}  // namespace ortbridge::kernels
