// Comparisons, logical and bitwise operators, and choices between tensors.
#include <limits>

#include "ops/promotion.h"

namespace ortbridge {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

using Relation = Value (Builder::*)(const Operand&, const Operand&);

Lower comparison(Relation relation) {
  return [relation](Builder& b, const Call& call) -> Values {
    DType dtype = result_type(call, "self", "other");
    if (dtype == DType::boolean) dtype = DType::uint8;
    return {(b.*relation)(promoted(b, call, "self", dtype), promoted(b, call, "other", dtype))};
  };
}
const Lowering kEqual({"aten.eq"}, comparison(&Builder::eq));
const Lowering kUnequal({"aten.ne"}, comparison(&Builder::ne));
const Lowering kLess({"aten.lt"}, comparison(&Builder::lt));
const Lowering kAtMost({"aten.le"}, comparison(&Builder::le));
const Lowering kGreater({"aten.gt"}, comparison(&Builder::gt));
const Lowering kAtLeast({"aten.ge"}, comparison(&Builder::ge));

// A logical operator's result is bool, so promotion makes it a bitwise one.
const Lowering kNot({"aten.bitwise_not", "aten.logical_not"}, unary(&Builder::bit_not));
const Lowering kAnd({"aten.bitwise_and", "aten.logical_and", "aten.__and__"},
                    binary(&Builder::bit_and));
const Lowering kOr({"aten.bitwise_or", "aten.logical_or", "aten.__or__"}, binary(&Builder::bit_or));
const Lowering kXor({"aten.bitwise_xor", "aten.logical_xor", "aten.__xor__"},
                    binary(&Builder::bit_xor));
const Lowering kShiftLeft({"aten.bitwise_left_shift", "aten.__lshift__"},
                          binary(&Builder::shift_left));
const Lowering kShiftRight({"aten.bitwise_right_shift", "aten.__rshift__"},
                           binary(&Builder::shift_right));

// A test that no integer passes.
Lower float_test(Value (*test)(Builder&, Value)) {
  return [test](Builder& b, const Call& call) -> Values {
    const Value x = call.tensor("self");
    return {is_float(x.dtype()) ? test(b, b.widen(x)) : b.tensor(0, DType::boolean)};
  };
}
const Lowering kIsNan({"aten.isnan"}, float_test([](Builder& b, Value x) { return b.isnan(x); }));
const Lowering kIsInfinite({"aten.isinf"}, float_test([](Builder& b, Value x) {
                             return b.eq(b.abs(x), kInfinity);
                           }));
const Lowering kIsHighest({"aten.isposinf"},
                          float_test([](Builder& b, Value x) { return b.eq(x, kInfinity); }));
const Lowering kIsLowest({"aten.isneginf"},
                         float_test([](Builder& b, Value x) { return b.eq(x, -kInfinity); }));

const Lowering kSignBit({"aten.signbit"}, [](Builder& b, const Call& call) -> Values {
  const Value x = call.tensor("self");
  return {b.lt(is_float(x.dtype()) ? b.copysign(1, x) : b.cast(x, DType::int64), 0)};
});

Values where(Builder& b, const Call& call) {
  const DType dtype = call.result().dtype;
  return {
      b.where(call.tensor("condition"), call.operand("self", dtype), call.operand("other", dtype))};
}
const Lowering kWhere({"aten.where.self", "aten.where.ScalarSelf", "aten.where.ScalarOther",
                       "aten.where.Scalar"},
                      where);

const Lowering kMaskedFill({"aten.masked_fill"}, [](Builder& b, const Call& call) -> Values {
  const Value x = call.tensor("self");
  return {b.where(call.tensor("mask"), call.operand("value", x.dtype()), x)};
});

const Lowering kHeaviside({"aten.heaviside"}, binary([](Builder& b, Value x, Value at_zero) {
                            if (x.dtype() == DType::boolean) return x | at_zero;
                            return b.where(b.eq(x, 0), at_zero, b.cast(b.gt(x, 0), x.dtype()));
                          }));

double largest_finite(DType dtype) {
  switch (dtype) {
    case DType::float16:
      return 0x1.ffcp15;
    case DType::bfloat16:
      return 0x1.fep127;
    case DType::float32:
      return std::numeric_limits<float>::max();
    default:
      return std::numeric_limits<double>::max();
  }
}

Values nan_to_num(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  if (!is_float(x.dtype())) return {x};
  const auto given = [&](const char* name, double otherwise) {
    return call.has(name) ? call.operand(name) : Operand(otherwise);
  };
  const double largest = largest_finite(x.dtype());
  const Value wide = b.widen(x);
  Value result = b.where(b.isnan(wide), given("nan", 0), wide);
  result = b.where(b.eq(wide, kInfinity), given("posinf", largest), result);
  return {b.where(b.eq(wide, -kInfinity), given("neginf", -largest), result)};
}
const Lowering kNanToNum({"aten.nan_to_num"}, nan_to_num);

}  // namespace
}  // namespace ortbridge
