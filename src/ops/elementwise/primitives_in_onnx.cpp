// Each primitive as ONNX operators, or as simpler primitives, that give PyTorch's answer.
#include <algorithm>
#include <cmath>

#include "ir/constant.h"
#include "ir/rewrite.h"
#include "ops/definition.h"
#include "ops/elementwise/formulas.h"

namespace ortbridge {
namespace {

// The operator that means just what the primitive does, and that ONNX Runtime has for the dtype.
std::optional<OpName> counterpart(Primitive primitive, DType dtype) {
  using enum Primitive;
  struct Pair {
    Primitive primitive;
    OpName op;
  };
  using Names = std::vector<Pair>;
  static const Names kAny{{where, "Where"},    {eq, "Equal"}, {lt, "Less"},
                          {le, "LessOrEqual"}, {neg, "Neg"},  {abs, "Abs"},
                          {add, "Add"},        {sub, "Sub"},  {mul, "Mul"}};
  static const Names kBool{{bit_not, "Not"}, {bit_and, "And"}, {bit_or, "Or"}, {bit_xor, "Xor"}};
  static const Names kInteger{{bit_not, "BitwiseNot"},
                              {bit_and, "BitwiseAnd"},
                              {bit_or, "BitwiseOr"},
                              {bit_xor, "BitwiseXor"}};
  static const Names kFloat{{div, "Div"},     {pow, "Pow"},   {max, "Max"},     {min, "Min"},
                            {floor, "Floor"}, {ceil, "Ceil"}, {round, "Round"}, {sqrt, "Sqrt"},
                            {exp, "Exp"},     {log, "Log"},   {sin, "Sin"}};
  static const Names kFloat32{{cos, "Cos"},     {tan, "Tan"},    {asin, "Asin"}, {acos, "Acos"},
                              {atan, "Atan"},   {sinh, "Sinh"},  {cosh, "Cosh"}, {asinh, "Asinh"},
                              {acosh, "Acosh"}, {atanh, "Atanh"}};
  for (const auto& [names, applies] : {std::pair{&kAny, true},
                                       {&kBool, dtype == DType::boolean},
                                       {&kInteger, is_integer(dtype)},
                                       {&kFloat, is_float(dtype)},
                                       {&kFloat32, dtype == DType::float32}}) {
    const auto found = std::ranges::find(*names, primitive, &Pair::primitive);
    if (applies && found != names->end()) return found->op;
  }
  return std::nullopt;
}

// Both are a value of x's dtype and shape, from an ONNX operator.
Value unary(Builder& b, OpName op, Value x, Attributes attributes = {}) {
  return b.onnx(op, {x}, x.type(), std::move(attributes));
}

Value binary(Builder& b, OpName op, Value x, Value y, Attributes attributes = {}) {
  return b.onnx(op, {x, y}, {x.dtype(), broadcast(x.shape(), y.shape())}, std::move(attributes));
}

Value cast(Builder& b, Value x, DType dtype) {
  if (x.dtype() == dtype) return unary(b, "Identity", x);
  // Out of range, PyTorch wraps, and ONNX does what it likes.
  if (is_float(x.dtype()) && is_integer(dtype) && size_of(dtype) < 4) {
    x = cast(b, x, DType::int64);
  }
  return b.onnx("Cast", {x}, {dtype, x.shape()}, {{"to", static_cast<int64_t>(dtype)}});
}

bool is_plain_divisor(Value y) { return y.scalar() && y.scalar() != 0.0 && y.scalar() != -1.0; }

// The processor traps on a division by 0, and on one of the least integer by -1. So this turns -1
// into 1, and fails the run with an index out of range for 0.
Value safe_divisor(Builder& b, Value y) {
  if (is_plain_divisor(y)) return y;
  const Value table = b.constant({y.dtype(), {1}}, encode(int64_t{0}, y.dtype()));
  const Value zero = b.onnx("Gather", {table, b.cast(b.eq(y, 0), DType::int64)}, y.type());
  return (y.dtype() == DType::uint8 ? y : b.where(b.eq(y, -1), 1, y)) + zero;
}

Value integer_quotient(Builder& b, Value x, Value y) {
  const Value quotient = binary(b, "Div", x, safe_divisor(b, y));
  if (is_plain_divisor(y) || y.dtype() == DType::uint8) return quotient;
  return b.where(b.eq(y, -1), -quotient, quotient);
}

// By squaring, as ONNX Runtime's Pow goes through float64.
Value integer_power(Builder& b, Value x, Value exponent) {
  Value result = b.tensor(1, x.dtype());
  Value square = x;
  if (const double known = exponent.scalar().value_or(-1); known >= 0 && known < 0x1p53) {
    for (auto bits = static_cast<int64_t>(known); bits != 0; bits /= 2, square = square * square) {
      if (bits % 2 != 0) result = result * square;
    }
    return result;
  }
  const size_t bits = 8 * size_of(x.dtype()) - (x.dtype() == DType::uint8 ? 0 : 1);
  for (size_t bit = 0; bit < bits; ++bit, square = square * square) {
    result = b.where(b.eq(b.bit_and(exponent, int64_t{1} << bit), 0), result, result * square);
  }
  return b.where(b.lt(exponent, 0) & b.ne(b.abs(x), 1), 0, result);
}

// ONNX shifts only unsigned integers. A count out of range shifts every bit out.
Value shift(Builder& b, Value x, Value count, bool left) {
  Integers powers;
  for (int bit = 0; bit < 64; ++bit) powers.push_back(static_cast<int64_t>(uint64_t{1} << bit));
  x = b.cast(x, DType::int64);
  count = b.cast(count, DType::int64);
  const Value in_range = b.ge(count, 0) & b.lt(count, left ? 64 : 63);
  const Value power =
      b.onnx("Gather", {b.integers(powers), b.where(in_range, count, 0)}, count.type());
  if (left) return b.where(in_range, x * power, 0);
  const Value quotient = binary(b, "Div", x, power);
  return b.where(in_range, quotient - b.gt(quotient * power, x), -b.cast(b.lt(x, 0), DType::int64));
}

// Whether a truncating division that left `rest` rounded up.
Value rounded_up(Builder& b, Value rest, Value y) {
  if (y.scalar() > 0.0) return b.lt(rest, 0);
  return b.ne(rest, 0) & b.bit_xor(b.lt(rest, 0), b.lt(y, 0));
}

Value on_integers(Builder& b, Primitive primitive, Value x, Value y) {
  switch (primitive) {
    case Primitive::div:
      return integer_quotient(b, x, y);
    case Primitive::fmod:
      return x - x / y * y;
    case Primitive::floor_div: {
      const Value quotient = x / y;
      return quotient - rounded_up(b, x - quotient * y, y);
    }
    case Primitive::remainder:
      return binary(b, "Mod", x, safe_divisor(b, y));
    case Primitive::pow:
      return integer_power(b, x, y);
    // ONNX Runtime's Max and Min are wrong for int64 past 2^31.
    case Primitive::max:
      return x.dtype() == DType::int64 ? b.where(b.lt(x, y), y, x) : binary(b, "Max", x, y);
    case Primitive::min:
      return x.dtype() == DType::int64 ? b.where(b.lt(y, x), y, x) : binary(b, "Min", x, y);
    case Primitive::shift_left:
    case Primitive::shift_right:
      return shift(b, x, y, primitive == Primitive::shift_left);
    default:
      throw Unsupported("this dtype");
  }
}

// As Python divides floats, which is what PyTorch does.
Value floor_quotient(Builder& b, Value x, Value y) {
  const Value rest = b.fmod(x, y);
  const Value quotient = (x - rest) / y - rounded_up(b, rest, y);
  const Value whole = b.floor(quotient);
  return b.where(b.eq(y, 0), x / y, whole + b.gt(quotient - whole, 0.5));
}

// Whether a sigmoid only scales its own operand, as in SiLU and QuickGELU, so that its absolute
// error is what counts.
bool is_gate(const Node& sigmoid) {
  const auto is_product = [](const Node* node) {
    return node != nullptr && (node->is("pointwise.mul") || node->is("Mul"));
  };
  const Value x = sigmoid.input(0);
  return std::ranges::all_of(sigmoid.output().users(), [&](const Node* user) {
    if (!is_product(user)) return false;
    const Value other = user->input(user->input(0) == sigmoid.output() ? 1 : 0);
    return other == x ||
           (is_product(x.producer()) && std::ranges::count(x.producer()->inputs, other) != 0);
  });
}

Value gelu(Builder& b, Value x, bool by_tanh) {
  if (b.target().operators == OperatorSet::contrib) {
    return unary(b, by_tanh ? OpName("com.microsoft.FastGelu") : OpName("com.microsoft.Gelu"), x);
  }
  return by_tanh ? unary(b, "Gelu", x, {{"approximate", "tanh"}}) : unary(b, "Gelu", x);
}

Value on_floats(Builder& b, const Node& node) {
  const Value x = node.input(0);
  const Value y = node.input(1);
  const bool single = x.dtype() == DType::float32;
  const Primitive primitive = primitive_of(node);
  switch (primitive) {
    case Primitive::fmod:
      return binary(b, "Mod", x, y, {{"fmod", 1}});
    case Primitive::remainder: {
      const Value rest = b.fmod(x, y);
      return b.where(rounded_up(b, rest, y), rest + y, rest);
    }
    case Primitive::floor_div:
      return floor_quotient(b, x, y);
    case Primitive::rsqrt:
      return unary(b, "Reciprocal", b.sqrt(x));
    case Primitive::tanh:
      // ONNX Runtime's can pass 1, and then acos or atanh of it would be NaN.
      return b.clamp(unary(b, "Tanh", x), -1, 1);
    case Primitive::sigmoid:
      // ONNX Runtime's is 0 from -18 down, and can pass 1.
      if (single && is_gate(node)) return unary(b, "Sigmoid", x);
      return unary(b, "Reciprocal", 1 + b.exp(-x));
    case Primitive::erf:
      if (single) return b.where(b.eq(x, x), unary(b, "Erf", x), x);
      break;
    case Primitive::gelu:
    case Primitive::gelu_tanh:
      if (single) return gelu(b, x, primitive == Primitive::gelu_tanh);
      break;
    default:
      break;
  }
  return by_formula(b, primitive, x, y);
}

// Relu and Clip, which ONNX Runtime can fuse with a convolution. Null for other nodes.
Value as_activation(Builder& b, const Node& node) {
  const auto has_number = [](const Node& bound) {
    return bound.input(1).rank() == 0 && bound.input(1).scalar() &&
           std::isfinite(*bound.input(1).scalar());
  };
  if (node.output().dtype() != DType::float32) return {};
  const Value x = node.input(0);
  if (node.is("pointwise.max") && has_number(node) && node.input(1).scalar() == 0.0) {
    return unary(b, "Relu", x);
  }
  const Node* lower = x.made_by("pointwise.max");
  if (node.is("pointwise.min") && has_number(node) && lower != nullptr && has_number(*lower)) {
    return b.onnx("Clip", {lower->input(0), lower->input(1), node.input(1)}, x.type());
  }
  return {};
}

Value in_onnx(Builder& b, const Node& node) {
  const Primitive primitive = primitive_of(node);
  const Value x = node.input(0);
  const Value y = node.input(1);
  const DType dtype = node.inputs.back().dtype();
  if (primitive == Primitive::cast) return cast(b, x, node.output().dtype());
  if (primitive == Primitive::ne) return ~b.eq(x, y);
  if (primitive == Primitive::where && dtype == DType::boolean) {
    return (x & y) | (~x & node.input(2));
  }
  if (const Value activation = as_activation(b, node)) return activation;
  if (const std::optional<OpName> op = counterpart(primitive, dtype)) {
    return b.onnx(*op, node.inputs, node.output().type());
  }
  return is_float(dtype) ? on_floats(b, node) : on_integers(b, primitive, x, y);
}

}  // namespace

void expand_primitives(Graph& graph) {
  Builder b(graph);
  for (bool changed = true; changed;) {
    changed = false;
    // Users first, so that each sees its operands as primitives.
    std::vector<Node*> nodes = graph.nodes();
    std::ranges::reverse(nodes);
    for (Node* node : nodes) {
      if (!node->is_primitive() || node->removed) continue;
      graph.set_position(node->position);
      graph.replace(*node, {conform(b, in_onnx(b, *node), node->output().type(), node->name())});
      changed = true;
    }
  }
}

}  // namespace ortbridge
