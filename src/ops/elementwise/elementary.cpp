// Roots, exponentials, logarithms and trigonometry.
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/promotion.h"

namespace ortbridge {
namespace {

using std::numbers::ln2;
using std::numbers::pi;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

const Lowering kSqrt({"aten.sqrt"}, unary(&Builder::sqrt));
const Lowering kRsqrt({"aten.rsqrt"}, unary(&Builder::rsqrt));
const Lowering kExp({"aten.exp"}, unary(&Builder::exp));
const Lowering kExpm1({"aten.expm1"}, unary(&Builder::expm1));
const Lowering kLog({"aten.log"}, unary(&Builder::log));
const Lowering kLog1p({"aten.log1p"}, unary(&Builder::log1p));
const Lowering kSin({"aten.sin"}, unary(&Builder::sin));
const Lowering kCos({"aten.cos"}, unary(&Builder::cos));
const Lowering kTan({"aten.tan"}, unary(&Builder::tan));
const Lowering kAsin({"aten.asin"}, unary(&Builder::asin));
const Lowering kAcos({"aten.acos"}, unary(&Builder::acos));
const Lowering kAtan({"aten.atan"}, unary(&Builder::atan));
const Lowering kSinh({"aten.sinh"}, unary(&Builder::sinh));
const Lowering kCosh({"aten.cosh"}, unary(&Builder::cosh));
const Lowering kTanh({"aten.tanh"}, unary(&Builder::tanh));
const Lowering kAsinh({"aten.asinh"}, unary(&Builder::asinh));
const Lowering kAcosh({"aten.acosh"}, unary(&Builder::acosh));
const Lowering kAtanh({"aten.atanh"}, unary(&Builder::atanh));
const Lowering kErf({"aten.erf"}, unary(&Builder::erf));
const Lowering kErfc({"aten.erfc"}, unary(&Builder::erfc));
const Lowering kSigmoid({"aten.sigmoid"}, unary(&Builder::sigmoid));
const Lowering kAtan2({"aten.atan2"}, binary(&Builder::atan2));

const Lowering kExp2({"aten.exp2"}, unary([](Builder& b, Value x) { return b.pow(2, x); }));

// Callers round these down, so the logarithm of a power of the base must be a whole number.
Lower logarithm(double base) {
  return unary([base](Builder& b, Value x) {
    const Value near = b.log(x) * (1 / std::log(base));
    const Value whole = b.round(near);
    return b.where(b.eq(b.pow(base, whole), x), whole, near);
  });
}
const Lowering kLog2({"aten.log2"}, logarithm(2));
const Lowering kLog10({"aten.log10"}, logarithm(10));

// Two factors, because 2^n alone may overflow where the product does not.
const Lowering kLdexp({"aten.ldexp"}, [](Builder& b, const Call& call) -> Values {
  const Value x = promoted(b, call, "self");
  if (is_float(call.tensor("other").dtype())) {
    return {x * b.cast(b.pow(2, b.widen(call.tensor("other"))), call.tensor("other").dtype())};
  }
  const double limit = x.dtype() == DType::float64 ? 2046 : 254;
  const Value power = b.clamp(parameter(call, "other"), -limit, limit);
  const Value half = b.trunc(power * 0.5);
  return {x * b.pow(2, half) * b.pow(2, power - half)};
});

const Lowering kToRadians({"aten.deg2rad"},
                          unary([](Builder&, Value x) { return x * (pi / 180); }));
const Lowering kToDegrees({"aten.rad2deg"},
                          unary([](Builder&, Value x) { return x * (180 / pi); }));

const Lowering kAngle({"aten.angle"}, unary([](Builder& b, Value x) {
                        return b.where(b.isnan(x), x, b.cast(b.lt(x, 0), x.dtype()) * pi);
                      }));

const Lowering kSinc({"aten.sinc"}, unary([](Builder& b, Value x) {
                       const Value angle = x * pi;
                       return b.where(b.eq(x, 0), 1, b.sin(angle) / angle);
                     }));

// Scaling by the longer side keeps the squares in range.
Value hypotenuse(Builder& b, Value x, Value y) {
  x = b.abs(x);
  y = b.abs(y);
  const Value longer = b.max(x, y);
  const Value ratio = b.min(x, y) / longer;
  const Value finite = b.where(b.eq(longer, 0), 0, longer * b.sqrt(ratio * ratio + 1));
  return b.where(b.eq(x, kInfinity) | b.eq(y, kInfinity), kInfinity, finite);
}
const Lowering kHypotenuse({"aten.hypot"}, binary(hypotenuse));

// `scale` is the natural logarithm of the base. Equal infinities have no difference.
Lower log_of_sum(double scale) {
  return binary([scale](Builder& b, Value x, Value y) {
    const Value gap = b.where(b.eq(x, y), 0, b.abs(x - y));
    return b.max(x, y) + b.log1p(b.exp(gap * -scale)) / scale;
  });
}
const Lowering kLogAddExp({"aten.logaddexp"}, log_of_sum(1));
const Lowering kLogAddExp2({"aten.logaddexp2"}, log_of_sum(ln2));

Lower weighted(Primitive logarithm) {
  return binary([logarithm](Builder& b, Value x, Value y) {
    return b.where(b.eq(x, 0) & b.eq(y, y), 0, x * b.primitive(logarithm, {y}));
  });
}
const Lowering kXLogY({"aten.xlogy"}, weighted(Primitive::log));
const Lowering kXLog1pY({"aten.special_xlog1py"}, weighted(Primitive::log1p));

const Lowering kEntropy({"aten.special_entr"}, unary([](Builder& b, Value x) {
                          const Value inside = b.where(b.eq(x, 0), 0, -x * b.log(x));
                          return b.where(b.lt(x, 0), -kInfinity, inside);
                        }));

double logit_margin(const Call& call) { return call.has("eps") ? call.real("eps") : -1; }

Values logit(Builder& b, const Call& call) {
  Value x = promoted(b, call, "self");
  if (logit_margin(call) >= 0) {
    const Value low = promoted(b, call, "eps");
    const Value high = b.widen(b.cast(1 - low, call.result().dtype));
    x = b.where(b.lt(x, low), low, b.min(x, high));
  }
  return {b.log(x / (1 - x))};
}
const Lowering kLogit({"aten.logit"}, logit);

Values logit_backward(Builder& b, const Call& call) {
  const Value x = promoted(b, call, "self");
  const double margin = logit_margin(call);
  const Value low = b.tensor(std::max(margin, 0.0), x.dtype());
  const Value slope = promoted(b, call, "grad_output") / (x * (1 - x));
  const double outside = margin < 0 ? std::numeric_limits<double>::quiet_NaN() : 0;
  return {b.where(b.ge(x, low) & b.le(x, 1 - low), slope, outside)};
}
const Lowering kLogitBackward({"aten.logit_backward"}, logit_backward);

}  // namespace
}  // namespace ortbridge
