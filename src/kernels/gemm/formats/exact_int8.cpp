// Both operands come as int8, from a model that was quantized elsewhere, and are multiplied as they
// are. The sums are exact up to 2^24, and beyond that are rounded as float32's are.
#include <numeric>

#include "kernels/gemm/formats/integer_format.h"

namespace ortbridge::kernels {
namespace {

class ExactInt8 : public IntegerFormat {
 public:
  using IntegerFormat::IntegerFormat;

  bool takes(DType left) const override { return left == DType::int8; }

  void multiply(Context& context, Matmul& p, std::span<char>&) const override {
    if (p.a.strides[1] != 1) p.a = context.dense(p.a);
    IntegerMatmul product = describe(p, integer_kernel(false));
    product.rows = [&a = p.a](int64_t first, int64_t count, RowGroup* buffer) {
      RowGroup* group = buffer;
      for (int64_t row = first; row < first + count; ++row) {
        for (int64_t k = 0; k < a.shape[1]; k += kGroupDepth, ++group) {
          *group = {.scale = 1};
          std::copy_n(a.as<int8_t>() + row * a.strides[0] + k,
                      std::min(kGroupDepth, a.shape[1] - k), group->levels);
          group->starts[0] =
              -kLevelOffset * std::accumulate(group->levels, group->levels + kGroupDepth, 0);
        }
      }
      return buffer;
    };
    run_integer_matmul(context, product);
  }

  void pack(Context& context, const Tensor& weight, const Tensor& panels) const override {
    pack_groups(context, weight, panels, [](void* weights) {
      ColumnGroup group{.scale = 1};
      for (int k = 0; k < kGroupDepth; ++k)
        group.codes[k] = static_cast<int8_t*>(weights)[k] + kLevelOffset;
      return group;
    });
  }
};

const RegisterFormat<ExactInt8> kExactInt8("exact_int8");

}  // namespace
}  // namespace ortbridge::kernels
