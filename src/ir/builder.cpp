// Nodes, constants and elementwise operations. Views are in builder_views.cpp.
#include "ir/builder.h"

#include <algorithm>

#include "ir/constant.h"

namespace ortbridge {
namespace {

OpName name_of(Primitive primitive) {
  static constexpr OpName kNames[] = {
#define ORTBRIDGE_ENTRY(name, operands, ...) OpName("pointwise." #name),
      ORTBRIDGE_PRIMITIVES(ORTBRIDGE_ENTRY)
#undef ORTBRIDGE_ENTRY
  };
  return kNames[static_cast<int>(primitive)];
}

DType common_dtype(const std::vector<Operand>& operands) {
  std::optional<DType> common;
  bool has_real = false;
  for (const Operand& operand : operands) {
    has_real = has_real || std::holds_alternative<double>(operand.held);
    if (const auto* value = std::get_if<Value>(&operand.held)) {
      common = promote(common.value_or(value->dtype()), value->dtype());
    }
  }
  if (has_real && !(common && is_float(*common))) return DType::float32;
  return common.value_or(DType::int64);
}

// Whether a cast from `from` to `to` keeps every value.
bool is_exact(DType from, DType to) {
  if (from == DType::boolean || is_float(from) == is_float(to)) return promote(from, to) == to;
  return is_float(to) && !is_half(to) && size_of(from) < size_of(to);
}

// bool has only the logical operations, which PyTorch's arithmetic on bool comes down to.
Primitive on_bool(Primitive primitive) {
  switch (primitive) {
    case Primitive::add:
    case Primitive::max:
      return Primitive::bit_or;
    case Primitive::mul:
    case Primitive::min:
      return Primitive::bit_and;
    default:
      return primitive;
  }
}

bool is_comparison(Primitive primitive) {
  return primitive == Primitive::eq || primitive == Primitive::ne || primitive == Primitive::lt ||
         primitive == Primitive::le;
}

// The operand that the operation leaves as it is, such as x in x * 1.
Value unchanged_operand(Primitive primitive, const Values& in) {
  const bool is_product = primitive == Primitive::mul;
  if ((is_product || primitive == Primitive::div || primitive == Primitive::pow) &&
      in[1].scalar() == 1.0) {
    return in[0];
  }
  if (is_product && in[0].scalar() == 1.0) return in[1];
  // -0.0 + 0.0 is 0.0, so this holds only for integers.
  if (primitive == Primitive::add && !is_float(in[0].dtype())) {
    if (in[1].scalar() == 0.0) return in[0];
    if (in[0].scalar() == 0.0) return in[1];
  }
  return {};
}

Value apply(Primitive primitive, const Operand& a, const Operand& b) {
  const auto* tensor = std::get_if<Value>(&a.held);
  Builder builder((tensor != nullptr ? *tensor : std::get<Value>(b.held)).graph());
  return builder.primitive(primitive, {a, b});
}

}  // namespace

DType promote(DType a, DType b) {
  if (a == b || b == DType::boolean) return a;
  if (a == DType::boolean) return b;
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
  return is_float(a) ? DType::float32 : DType::int16;
}

Primitive primitive_of(const Node& node) {
  for (const PrimitiveInfo& info : kPrimitives) {
    if (node.is(name_of(info.id))) return info.id;
  }
  throw std::logic_error(node.name() + " is not a primitive");
}

Value Builder::onnx(OpName op, Values inputs, const Type& result, Attributes attributes) {
  return graph_.add(op, std::move(inputs), {result}, std::move(attributes)).output();
}

Values Builder::fused(FusedName name, Values inputs, const std::vector<Type>& results,
                      Attributes attributes) {
  return graph_.add(name, std::move(inputs), results, std::move(attributes)).outputs;
}

Value Builder::in_place(FusedName name, Values inputs, Attributes attributes) {
  const Type type = inputs.at(0).type();
  const Value contents = fused(name, std::move(inputs), {type}, std::move(attributes))[0];
  graph_.mark_effect(*contents.producer());
  contents.producer()->in_place = true;
  return contents;
}

void Builder::check(Value condition, const std::string& message, Attributes attributes) {
  if (!target().has_our_kernels() || condition.scalar() == 1.0) return;
  attributes["message"] = message;
  if (target().has_cuda_kernels() && condition.scalar() == 0.0 && condition.numel().at_least(1)) {
    attributes["fails"] = 1;
  }
  const Values token =
      fused("Assert", {cast(condition, DType::boolean)}, {{DType::boolean, {0}}}, attributes);
  graph_.mark_effect(*token[0].producer());
}

Value Builder::constant(const Type& type, std::string bytes) {
  return onnx("Constant", {}, type, {{"bytes", std::move(bytes)}});
}

Value Builder::integers(const Integers& values) {
  std::string bytes;
  for (const int64_t value : values) bytes += encode(value, DType::int64);
  return constant({DType::int64, {static_cast<int64_t>(values.size())}}, bytes);
}

Value Builder::tensor(const Operand& operand, DType dtype) {
  if (const auto* value = std::get_if<Value>(&operand.held)) return cast(*value, dtype);
  if (const auto* real = std::get_if<double>(&operand.held)) {
    return constant({dtype, {}}, encode(*real, dtype));
  }
  const Size& size = std::get<Size>(operand.held);
  if (size.is_constant()) return constant({dtype, {}}, encode(size.value(), dtype));
  return cast(reshape(sizes({size}), {}), dtype);
}

Value Builder::full(const Shape& shape, const Operand& fill, DType dtype) {
  return expand(tensor(fill, dtype), shape);
}

Value Builder::sizes(const Shape& sizes) {
  if (!is_constant(sizes)) {
    return onnx("sizes", {}, {DType::int64, {static_cast<int64_t>(sizes.size())}},
                {{"sizes", sizes}});
  }
  Integers values;
  for (const Size& size : sizes) values.push_back(size.value());
  return integers(values);
}

Value Builder::iota(const Size& count) {
  constexpr int64_t kLongestConstant = 1024;
  if (count.is_constant() && count.value() <= kLongestConstant) {
    Integers values;
    for (int64_t i = 0; i < count.value(); ++i) values.push_back(i);
    return integers(values);
  }
  constexpr DType kInt = DType::int64;
  return onnx("Range", {tensor(0, kInt), tensor(count, kInt), tensor(1, kInt)}, {kInt, {count}});
}

Value Builder::iota(const Size& count, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(normal_axis(axis, rank)) = count;
  return reshape(iota(count), shape);
}

Value Builder::cast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (x.scalar()) {
    const std::string& bytes = x.base().producer()->text("bytes");
    return is_float(x.dtype()) ? full(x.shape(), *x.scalar(), dtype)
                               : full(x.shape(), decode_integer(bytes, x.dtype()), dtype);
  }
  if (const Node* earlier = x.made_by("pointwise.cast")) {
    const Value original = earlier->input(0);
    if (original.dtype() == dtype && is_exact(dtype, x.dtype())) return original;
  }
  return onnx("pointwise.cast", {x}, {dtype, x.shape()});
}

Value Builder::where(Value condition, const Operand& yes, const Operand& no) {
  const DType dtype = common_dtype({yes, no});
  const Values in{cast(condition, DType::boolean), tensor(yes, dtype), tensor(no, dtype)};
  const Shape shape = broadcast(in[0].shape(), broadcast(in[1].shape(), in[2].shape()));
  if (const auto known = in[0].scalar()) return expand(in[*known != 0 ? 1 : 2], shape);
  return onnx("pointwise.where", in, {dtype, shape});
}

Value Builder::primitive(Primitive primitive, const std::vector<Operand>& operands) {
  if (primitive == Primitive::where) {
    return where(std::get<Value>(operands.at(0).held), operands.at(1), operands.at(2));
  }
  DType dtype = widened(common_dtype(operands));
  if (primitive >= Primitive::floor && !is_float(dtype)) dtype = DType::float32;
  if (dtype == DType::boolean) primitive = on_bool(primitive);
  Values in;
  Shape shape;
  for (const Operand& operand : operands) {
    shape = broadcast(shape, in.emplace_back(tensor(operand, dtype)).shape());
  }
  if (const Value same = unchanged_operand(primitive, in)) return expand(same, shape);
  return onnx(name_of(primitive), in, {is_comparison(primitive) ? DType::boolean : dtype, shape});
}

Value operator+(const Operand& a, const Operand& b) { return apply(Primitive::add, a, b); }
Value operator-(const Operand& a, const Operand& b) { return apply(Primitive::sub, a, b); }
Value operator*(const Operand& a, const Operand& b) { return apply(Primitive::mul, a, b); }
Value operator/(const Operand& a, const Operand& b) { return apply(Primitive::div, a, b); }
Value operator&(Value a, Value b) { return apply(Primitive::bit_and, a, b); }
Value operator|(Value a, Value b) { return apply(Primitive::bit_or, a, b); }
Value operator-(Value x) { return Builder(x.graph()).neg(x); }
Value operator~(Value x) { return Builder(x.graph()).bit_not(x); }

}  // namespace ortbridge
