// Gemm(a, b, addend?) = alpha * a @ b + addend, for a [..., M, K] and b [..., K, N] whose leading
// axes broadcast. The addend and the result are float32. b is in a weight format, which is its
// dtype unless `format` names one, and the format says what a may be: see formats/.
//
// With the attribute `packed_columns`, which is N, b is the output of PackWeight. With `epilogue`,
// a pointwise program whose input `product_input` is that result, the node gives the program's
// outputs and its inputs after the addend are the program's others.
//
// Between two nodes of quantizing formats, the matrix may pass already quantized, in a form that
// holds for this process alone. The first has `quantized_output`, and the second
// `quantized_depth`, which is K.
#include <algorithm>

#include "kernels/core/strided_copy.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/formats/format.h"
#include "kernels/gemm/stack.h"

namespace ortbridge::kernels {
namespace {

Dims quantized_shape(int64_t rows, int64_t columns) {
  return {rows, ceil_div(columns, kGroupDepth) * kRowGroupWords};
}

class Gemm : public Kernel {
 public:
  explicit Gemm(const AttributeReader& attributes)
      : format_(named_format(attributes)),
        alpha_(attributes.real("alpha").value_or(1)),
        packed_columns_(size_attribute(attributes, "packed_columns")),
        quantized_depth_(size_attribute(attributes, "quantized_depth")),
        quantized_output_(attributes.integer("quantized_output").value_or(0) != 0),
        product_input_(attributes.integer("product_input").value_or(0)) {
    const bool is_integer = format_ != nullptr && format_->layout.is_integer();
    require(!is_integer || packed_columns_, "an integer format needs packed_columns");
    require((is_integer && format_->layout.source == DType::float32) ||
                (!quantized_depth_ && !quantized_output_),
            "only a format that quantizes takes or gives a quantized matrix");
    if (const auto text = attributes.text("epilogue")) program_.emplace(*text);
  }

  void run(Context& context) const override {
    const WeightFormat& format = format_ ? *format_ : weight_format(context.input(1).dtype);
    Matmul p{.a = context.input(0),
             .b = context.input(1, format.layout.stored),
             .packed = packed_columns_.has_value(),
             .scale = alpha_};
    require(quantized_depth_ ? p.a.dtype == DType::int32 : format.takes(p.a.dtype), "input 0 is ",
            p.a.dtype, ", which a weight of format ", format.layout.name, " cannot multiply");
    const Dims shape = result_shape(p.a, p.b, format.layout);
    std::optional<Epilogue> epilogue;
    if (program_) {
      p.epilogue =
          &epilogue.emplace(context, *program_, product_input_, 3, shape, quantized_output_);
    }
    if (quantized_output_) {
      p.quantized = context.output(0, DType::int32, quantized_shape(shape[0], shape[1])).data;
    }
    p.c = program_ || quantized_output_ ? Tensor{program_ ? epilogue->room_for_product() : nullptr,
                                                 DType::float32, shape, dense_strides(shape)}
                                        : context.output(0, DType::float32, shape);
    if (context.has_input(2)) p.addend = context.input(2, DType::float32).broadcast_to(shape);
    if (p.c.numel() == 0) return;
    if (p.addend && p.addend->strides[-1] != 1 && shape[-1] > 1) {
      if (p.c.data == nullptr) p.c.data = context.scratch<float>(p.c.numel());
      copy(context, *p.addend, p.c);
      p.addend = p.c;
    }

    std::span<char> workspace;
    if (p.a.shape[-1] == 0) {
      // An empty sum is that of one zero.
      float zero = 0;
      p.a = {&zero, DType::float32, {shape[-2], 1}, {0, 0}};
      p.b = {&zero, DType::float32, {1, shape[-1]}, {0, 0}};
      p.packed = false;
      p.scale = 1;
      return weight_format(DType::float32).multiply(context, p, workspace);
    }
    if (p.packed) p.b = context.dense(p.b);
    format.multiply(context, p, workspace);
  }

 private:
  Dims result_shape(const Tensor& a, const Tensor& b, const WeightLayout& layout) const {
    require(a.rank() >= 2 && b.rank() >= 2, "the operands must be matrices, but their shapes are ",
            a.shape, " and ", b.shape);
    if (packed_columns_) {
      const int64_t depth = quantized_depth_.value_or(a.shape[-1]);
      require(!layout.is_integer() || (a.rank() == 2 && depth > 0),
              "an integer format needs one matrix with columns, not the shape ", a.shape);
      require(!quantized_depth_ || a.shape == quantized_shape(a.shape[0], depth),
              "a quantized matrix of ", depth, " columns cannot have shape ", a.shape);
      require_packed(b, layout, depth, *packed_columns_);
      return with_matrix(a.shape, a.shape[-2], *packed_columns_);
    }
    Dims shape;
    bool fits = a.shape[-1] == b.shape[-2];
    for (int d = -std::max(a.rank(), b.rank()); d < -2; ++d) {
      const int64_t left = -d <= a.rank() ? a.shape[d] : 1;
      const int64_t right = -d <= b.rank() ? b.shape[d] : 1;
      fits = fits && (left == right || left == 1 || right == 1);
      shape.push_back(left == 1 ? right : left);
    }
    require(fits, "shapes ", a.shape, " and ", b.shape, " cannot be multiplied");
    shape.push_back(a.shape[-2]);
    shape.push_back(b.shape[-1]);
    return shape;
  }

  const WeightFormat* format_;
  float alpha_;
  std::optional<int64_t> packed_columns_;
  std::optional<int64_t> quantized_depth_;
  bool quantized_output_;
  int64_t product_input_;
  std::optional<pointwise::Program> program_;
};

const Register<Gemm> kGemm("Gemm");

}  // namespace
}  // namespace ortbridge::kernels
