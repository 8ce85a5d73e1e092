// int8, and after all of its panels those of its rounding error, in int4. Most rows are multiplied
// by the first alone. A row that must be exact is multiplied by both, as the mean pixel is in
// image/convolution/quantized.cpp.
#include "kernels/gemm/formats/integer_format.h"

namespace ortbridge::kernels {
namespace {

class RefinedInt8 : public QuantizingFormat {
 public:
  using QuantizingFormat::QuantizingFormat;

  void pack(Context& context, const Tensor& weight, const Tensor& panels) const override {
    const int64_t depth = weight.shape[0], columns = weight.shape[1];
    const Tensor first = part(coarse(), panels.data, depth, columns);
    coarse().pack(context, weight, first);
    auto* errors = context.scratch<float>(weight.numel());
    context.parallel_ranges(columns, 8 * depth, [&](int64_t j, int64_t end, int) {
      for (; j < end; ++j) {
        float* column = errors + j * depth;
        coarse().read_column(first, j, depth, column);
        for (int64_t k = 0; k < depth; ++k)
          column[k] = weight.as<float>()[k * weight.strides[0] + j * weight.strides[1]] - column[k];
      }
    });
    fine().pack(context, {errors, DType::float32, weight.shape, {1, depth}},
                part(fine(), first.as<uint8_t>() + first.numel(), depth, columns));
  }

  std::optional<IntegerTile> refinement(IntegerTile whole) const override {
    whole.b += part(coarse(), nullptr, whole.groups * kGroupDepth, whole.columns).numel();
    whole.nibbles = fine().nibbles;
    return whole;
  }

  void read_column(const Tensor& panels, int64_t column, int64_t depth,
                   float* target) const override {
    coarse().read_column(part(coarse(), panels.data, depth, column + 1), column, depth, target);
  }

 private:
  static const QuantizingFormat& coarse() { return quantizing_format("int8"); }
  static const QuantizingFormat& fine() { return quantizing_format("int4"); }

  static Tensor part(const WeightFormat& format, void* data, int64_t depth, int64_t columns) {
    const Dims shape(format.layout.packed_shape(depth, columns));
    return {data, DType::uint8, shape, dense_strides(shape)};
  }
};

const RegisterFormat<RefinedInt8> kRefinedInt8("refined_int8");

}  // namespace
}  // namespace ortbridge::kernels
