#include "ops/linear/matmul.h"

#include "ops/definition.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// The operand of a transposed matrix, or else null.
Value untransposed(Value x) {
  const Node* transpose = x.made_by("view.transpose");
  return transpose && x.rank() == 2 ? transpose->input(0) : Value();
}

// MatMul broadcasts its leading axes itself, without the copy that Expand would make.
Value unexpanded(Value x) {
  const Node* expand = x.made_by("view.expand");
  if (!expand || expand->input(0).rank() < 2) return x;
  const Value source = expand->input(0);
  return source.size(-1) == x.size(-1) && source.size(-2) == x.size(-2) ? source : x;
}

Shape product_shape(Value left, Value right) {
  const auto leading = [](Value x) { return Shape(x.shape().begin(), x.shape().end() - 2); };
  Shape shape = broadcast(leading(left), leading(right));
  shape.push_back(left.size(-2));
  shape.push_back(right.size(-1));
  return shape;
}

Values gemm_in_onnx(Builder& b, const Node& node) {
  const Value left = node.input(0);
  const Value right = node.input(1);
  const Value addend = node.input(2);
  const Type& type = node.output().type();
  const double alpha = node.real("alpha", 1);
  // Quantizers and other tools know a linear layer as a MatMul with a stored weight.
  const bool is_layer = right.frozen() && !left.frozen();
  if (type.shape.size() == 2 && is_float(type.dtype) && static_cast<float>(alpha) == alpha &&
      !is_layer) {
    const Value left_source = untransposed(left);
    const Value right_source = untransposed(right);
    Values inputs{left_source ? left_source : left, right_source ? right_source : right};
    if (addend) inputs.push_back(addend);
    return {b.onnx("Gemm", inputs, type,
                   {{"alpha", alpha},
                    {"transA", int64_t{left_source ? 1 : 0}},
                    {"transB", int64_t{right_source ? 1 : 0}}})};
  }
  // Narrow integers wrap to the same result in int32, for which MatMul has a kernel.
  const DType dtype = !is_float(type.dtype) && size_of(type.dtype) < 4 ? DType::int32 : type.dtype;
  const Value first = b.cast(unexpanded(left), dtype);
  const Value second = b.cast(unexpanded(right), dtype);
  Value product = b.onnx("MatMul", {first, second}, {dtype, product_shape(first, second)});
  if (alpha != 1) product = product * alpha;
  return {addend ? product + addend : product};
}

const Define kGemm("Gemm", {.standard = gemm_in_onnx, .has_kernel = has_product_kernel});

// A vector stands for a row on the left and a column on the right. The addend has the shape of the
// result, or broadcasts to it.
Value product_of(Builder& b, Value left, Value right, Value addend = {}, double scale = 1) {
  const bool row = left.rank() == 1;
  const bool column = right.rank() == 1;
  if (row) left = b.unsqueeze(left, 0);
  if (column) right = b.unsqueeze(right, 1);
  if (column && addend) addend = b.reshape(addend, {addend.numel(), 1});
  Value product = matmul(b, left, right, addend, scale);
  if (row) product = b.squeeze(product, -2);
  return column ? b.squeeze(product, -1) : product;
}

// The arguments are named differently in each schema.
Values plain_product(Builder& b, const Call& call) {
  return {product_of(b, call.tensor(call.name_at(0)), call.tensor(call.name_at(1)))};
}

// beta * self + alpha * product. A factor of 0 drops its term, NaN and all.
Values added_product(Builder& b, const Call& call) {
  const Value left = call.tensor(call.name_at(1));
  const Value right = call.tensor(call.name_at(2));
  const DType dtype = widened(call.result().dtype);
  const Value alpha = call.operand("alpha", dtype);
  const Value beta = call.operand("beta", dtype);
  Value addend = beta.scalar() == 0.0 ? Value() : b.cast(call.tensor("self"), dtype);
  if (addend && beta.scalar() != 1.0) addend = addend * beta;
  if (alpha.scalar() == 0.0) return {addend ? addend : b.zeros(call.result())};
  if (alpha.scalar() == 1.0 || (alpha.scalar() && is_float(dtype))) {
    return {product_of(b, left, right, addend, *alpha.scalar())};
  }
  const Value scaled = product_of(b, left, right) * alpha;
  return {addend ? scaled + addend : scaled};
}

const Lowering kProduct({"aten.mm", "aten.bmm", "aten.mv", "aten.dot", "aten.vdot"}, plain_product);
const Lowering kAddedProduct({"aten.addmm", "aten.baddbmm", "aten.addmv"}, added_product);

Values integer_product(Builder& b, const Call& call) {
  return {matmul(b, b.cast(call.tensor("self"), DType::int32),
                 b.cast(call.tensor("mat2"), DType::int32))};
}

const Lowering kIntegerProduct({"aten._int_mm"}, integer_product);

// `x` in `dtype`, if that loses nothing. Otherwise null.
Value exactly_in(Builder& b, Value x, DType dtype) {
  const Node* cast = x.made_by("pointwise.cast");
  const bool fits = x.dtype() == dtype || (cast != nullptr && cast->input(0).dtype() == dtype);
  return fits ? b.cast(x, dtype) : Value();
}

// The operands keep their dtype, for the tensor cores. The product is rounded to that only if
// nothing is left to do to it.
Value product_on_gpu(Builder& b, Value left, Value right, Value addend, double scale) {
  const DType dtype = promote(left.dtype(), right.dtype());
  unsupported_if(!is_float(dtype), "integers");
  const Shape shape = product_shape(left, right), leading(shape.begin(), shape.end() - 2);
  const auto stacked = [&](Value x) {
    if (leading.empty()) return x;
    Shape sizes = leading;
    sizes.insert(sizes.end(), {x.size(-2), x.size(-1)});
    return b.reshape(b.expand(x, sizes), {product(leading), x.size(-2), x.size(-1)});
  };
  left = stacked(b.cast(left, dtype));
  right = stacked(b.cast(right, dtype));
  const Value bias =
      addend && scale == 1 && leading.empty() ? exactly_in(b, addend, dtype) : Value();
  const bool is_final = scale == 1 && (bias || !addend);
  const Type type{is_final ? dtype : widened(dtype), product_shape(left, right)};
  Values inputs{left, right};
  if (bias) inputs.push_back(bias);
  const Value y = b.reshape(b.fused("Matmul", inputs, {type})[0], shape);
  return is_final ? y : addend ? y * scale + addend : y * scale;
}

}  // namespace

bool has_product_kernel(const Node& node) {
  return node.input(0).dtype() == DType::float32 || node.input(0).dtype() == DType::bfloat16 ||
         node.has("format");
}

Value packed_weight(Builder& b, Value matrix, const std::string& format) {
  const WeightLayout& layout =
      *(format.empty() ? weight_layout(matrix.dtype()) : weight_layout(format));
  const auto sizes = layout.packed_shape(matrix.size(0).value(), matrix.size(1).value());
  Attributes attributes;
  if (!format.empty()) attributes["format"] = format;
  return b.fused("PackWeight", {matrix}, {{layout.stored, {sizes.begin(), sizes.end()}}},
                 attributes)[0];
}

Value matmul(Builder& b, Value left, Value right, Value addend, double scale) {
  const Type type{widened(promote(left.dtype(), right.dtype())), product_shape(left, right)};
  if (type.dtype == DType::boolean) throw Unsupported("a matrix product of bool is not defined");
  if (addend) addend = b.cast(addend, type.dtype);
  if (left.size(-1) == 0 || product(type.shape) == 0) {
    return addend ? b.expand(addend, type.shape) : b.zeros(type);
  }
  if (b.target().has_cuda_kernels()) return product_on_gpu(b, left, right, addend, scale);
  Values inputs{b.cast(left, type.dtype), b.cast(right, type.dtype)};
  if (addend) inputs.push_back(addend);
  Attributes attributes;
  if (scale != 1) attributes["alpha"] = scale;
  return b.fused("Gemm", inputs, {type}, attributes)[0];
}

}  // namespace ortbridge
