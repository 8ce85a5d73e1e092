// Elementwise arithmetic, rounding and casts.
#include <cmath>

#include "ops/promotion.h"

namespace ortbridge {
namespace {

Values convert(Builder& /*b*/, const Call& call) {
  unsupported_if(call.has("pin_memory") && call.flag("pin_memory"), "pinned memory");
  // Under vmap, a number may come in the place of the tensor.
  return {call.operand(call.name_at(0), call.result().dtype)};
}
const Lowering kConvert({"aten._to_copy", "prims.convert_element_type"}, convert);

Values add(Builder& b, const Call& call) {
  Value x = promoted(b, call, "self");
  Value y = promoted(b, call, "other");
  if (call.is("aten.rsub")) std::swap(x, y);
  if (call.has("alpha")) y = y * promoted(b, call, "alpha");
  return {call.is("aten.add") ? x + y : x - y};
}
const Lowering kAdd({"aten.add", "aten.sub", "aten.rsub"}, add);

// Eager does not round a lone factor or divisor to a 16-bit float.
Value factor(Builder& b, const Call& call) {
  const bool lone = !call.is_tensor("other") || call.tensor("other").numel() == 1;
  return lone ? parameter(call, "other") : promoted(b, call, "other");
}

const Lowering kMultiply({"aten.mul"}, [](Builder& b, const Call& call) -> Values {
  return {promoted(b, call, "self") * factor(b, call)};
});

Values divide(Builder& b, const Call& call) {
  const Value x = promoted(b, call, "self");
  const Value y = factor(b, call);
  const std::string mode = call.has("rounding_mode") ? call.text("rounding_mode") : "";
  if (mode == "floor" || call.is("aten.floor_divide")) return {b.floor_div(x, y)};
  if (mode.empty() || !is_float(x.dtype())) return {x / y};
  // Unless the divisor is one number, eager rounds a 16-bit quotient before it truncates.
  return {b.trunc(y.numel() == 1 ? x / y : b.cast(x / y, call.result().dtype))};
}
const Lowering kDivide({"aten.div", "aten.true_divide", "aten.floor_divide"}, divide);

const Lowering kRemainder({"aten.remainder"}, binary(&Builder::remainder));
const Lowering kFmod({"aten.fmod"}, binary(&Builder::fmod));
const Lowering kMaximum({"aten.maximum"}, binary(&Builder::max));
const Lowering kMinimum({"aten.minimum"}, binary(&Builder::min));
const Lowering kCopysign({"aten.copysign"}, binary(&Builder::copysign));
const Lowering kNegate({"aten.neg"}, unary(&Builder::neg));
const Lowering kAbsolute({"aten.abs"}, unary(&Builder::abs));
const Lowering kReciprocal({"aten.reciprocal"}, unary([](Builder&, Value x) { return 1 / x; }));

const Lowering kFma({"prims.fma"}, [](Builder& b, const Call& call) {
  const auto operand = [&](int i) { return call.operand(call.name_at(i), call.result().dtype); };
  return Values{b.mul(operand(0), operand(1)) + operand(2)};
});
// These two pass NaN on only if both operands are NaN.
const Lowering kFmax({"aten.fmax"}, binary([](Builder& b, Value x, Value y) {
                       return is_float(x.dtype()) ? b.where(b.ge(x, y) | b.isnan(y), x, y)
                                                  : b.max(x, y);
                     }));
const Lowering kFmin({"aten.fmin"}, binary([](Builder& b, Value x, Value y) {
                       return is_float(x.dtype()) ? b.where(b.le(x, y) | b.isnan(y), x, y)
                                                  : b.min(x, y);
                     }));

// Eager has its own formulas for these exponents, which differ from pow at -0 and -inf.
Value small_power(Builder& b, Value x, double exponent) {
  if (exponent == 0) return b.tensor(1, x.dtype());
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (!is_float(x.dtype())) return {};
  if (exponent == 0.5) return b.sqrt(x);
  if (exponent == -0.5) return b.rsqrt(x);
  if (exponent == -1) return 1 / x;
  if (exponent == -2) return 1 / (x * x);
  return {};
}

Values power(Builder& b, const Call& call) {
  const Value base = promoted(b, call, "self");
  const Value exponent = promoted(b, call, "exponent");
  if (!call.is_tensor("exponent") && exponent.scalar()) {
    unsupported_if(!is_float(base.dtype()) && call.real("exponent") < 0,
                   "a negative power of integers");
    // Eager takes no short cut to a root of float16.
    const bool is_plain =
        call.result().dtype == DType::float16 && std::abs(call.real("exponent")) == 0.5;
    if (is_plain) return {b.pow(base, exponent)};
    if (const Value known = small_power(b, base, *exponent.scalar())) return {known};
  }
  return {base.dtype() == DType::boolean ? base | ~exponent : b.pow(base, exponent)};
}
const Lowering kPower({"aten.pow"}, power);

// A NaN has the sign 0.
Value sign(Builder& b, Value x) {
  if (x.dtype() == DType::boolean) return x;
  return b.cast(b.gt(x, 0), x.dtype()) - b.cast(b.lt(x, 0), x.dtype());
}
const Lowering kSign({"aten.sign", "aten.sgn"}, unary(sign));

Lower rounding(Primitive primitive) {
  return unary([primitive](Builder& b, Value x) {
    return is_float(x.dtype()) ? b.primitive(primitive, {x}) : x;
  });
}
const Lowering kFloor({"aten.floor"}, rounding(Primitive::floor));
const Lowering kCeil({"aten.ceil"}, rounding(Primitive::ceil));
const Lowering kTrunc({"aten.trunc"}, rounding(Primitive::trunc));
const Lowering kRound({"aten.round.default"}, rounding(Primitive::round));
const Lowering kFraction({"aten.frac"}, unary([](Builder& b, Value x) { return x - b.trunc(x); }));

Values round_to_decimals(Builder& b, const Call& call) {
  const Value x = promoted(b, call, "self");
  const int64_t decimals = call.integer("decimals");
  unsupported_if(!is_float(x.dtype()), "integers");
  const double unit = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  return {decimals < 0 ? b.round(x / unit) * unit : b.round(x * unit) / unit};
}
const Lowering kRoundToDecimals({"aten.round.decimals"}, round_to_decimals);

Values clamp(Builder& b, const Call& call) {
  Value x = promoted(b, call, "self");
  if (call.has("min")) x = b.max(x, promoted(b, call, "min"));
  if (call.has("max")) x = b.min(x, promoted(b, call, "max"));
  return {x};
}
const Lowering kClamp({"aten.clamp", "aten.clamp_min", "aten.clamp_max"}, clamp);

// Starting from the nearer end makes both ends exact.
Values interpolate(Builder& b, const Call& call) {
  const Value start = promoted(b, call, "self");
  const Value end = promoted(b, call, "end");
  const Value weight = parameter(call, "weight");
  const auto known = weight.scalar();
  const Value near_start =
      known ? b.tensor(std::abs(*known) < 0.5, DType::boolean) : b.lt(b.abs(weight), 0.5);
  return {b.where(near_start, weight, weight - 1) * (end - start) +
          b.where(near_start, start, end)};
}
const Lowering kInterpolate({"aten.lerp"}, interpolate);

Values add_scaled(Builder& b, const Call& call) {
  const Value scaled = parameter(call, "value") * promoted(b, call, "tensor1");
  const Value last = promoted(b, call, "tensor2");
  return {promoted(b, call, "self") + (call.is("aten.addcmul") ? scaled * last : scaled / last)};
}
const Lowering kAddScaled({"aten.addcmul", "aten.addcdiv"}, add_scaled);

}  // namespace
}  // namespace ortbridge
