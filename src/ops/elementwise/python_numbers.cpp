// What our runtime leaves to Python, and an exported model has to do itself: arithmetic on floats
// that come from sizes or data, and the drawing of seeds.
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

Value arithmetic(Builder& b, const Call& call) {
  static const std::map<std::string, Primitive> kByName{
      {"add", Primitive::add},       {"sub", Primitive::sub},
      {"mul", Primitive::mul},       {"truediv", Primitive::div},
      {"pow", Primitive::pow},       {"floordiv", Primitive::floor_div},
      {"mod", Primitive::remainder}, {"max", Primitive::max},
      {"min", Primitive::min},       {"neg", Primitive::neg},
      {"abs", Primitive::abs},       {"floor", Primitive::floor},
      {"ceil", Primitive::ceil},     {"round", Primitive::round},
      {"trunc", Primitive::trunc},   {"int", Primitive::trunc},
      {"sqrt", Primitive::sqrt},     {"sin", Primitive::sin},
      {"cos", Primitive::cos},       {"tan", Primitive::tan},
      {"tanh", Primitive::tanh},     {"eq", Primitive::eq},
      {"ne", Primitive::ne},         {"lt", Primitive::lt},
      {"le", Primitive::le}};
  const std::string& name = call.text("function");
  std::vector<Operand> operands{call.operand("x", DType::float64)};
  if (call.has("y")) operands.emplace_back(call.operand("y", DType::float64));
  const Value x = std::get<Value>(operands[0].held);
  if (name == "float") return x;
  if (name == "gt") return b.gt(x, operands.at(1));
  if (name == "ge") return b.ge(x, operands.at(1));
  const auto found = kByName.find(name);
  unsupported_if(found == kByName.end() ||
                     kPrimitives[static_cast<int>(found->second)].operands != operands.size(),
                 "a number that varies");
  return b.primitive(found->second, operands);
}

const Lowering kArithmetic({"python.arithmetic"}, [](Builder& b, const Call& call) {
  return Values{arithmetic(b, call)};
});

// Dropout is the one random operator that ONNX Runtime has at opset 22, so its mask gives the
// bits.
Values seed(Builder& b, const Call& /*call*/) {
  constexpr int kBits = 52;
  const Type bits{DType::float32, {kBits}};
  const Values operands{b.zeros(bits), b.tensor(0.5, DType::float32), b.tensor(1, DType::boolean)};
  Node& dropout = b.graph().add("Dropout", operands, {bits, {DType::boolean, bits.shape}});
  b.graph().mark_effect(dropout);
  const Value powers = b.pow(b.tensor(2, DType::float64), b.iota(kBits));
  return {b.cast(sum(b, powers * dropout.output(1), {0}), DType::int64)};
}

const Lowering kSeed({"ortbridge.seed"}, seed);

}  // namespace
}  // namespace ortbridge
