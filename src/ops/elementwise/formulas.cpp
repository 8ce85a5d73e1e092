#include "ops/elementwise/formulas.h"

#include <cmath>
#include <numbers>

namespace ortbridge {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::ln2;
using std::numbers::pi;
using std::numbers::sqrt2;

// Past this, 1 + x * x rounds to x * x in float64.
constexpr double kLarge = 1e8;
// GELU by tanh is x * sigmoid(kGeluScale * (x + kGeluCubic * x^3)).
constexpr double kGeluScale = 2 * sqrt2 * inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

// -0.0 is negative here.
Value is_negative(Builder& b, Value x) { return b.lt(x + 1 / x, 0); }

// ONNX Runtime's Where can lose the sign of a zero, and a product cannot.
Value copysign(Builder& b, Value x, Value y) {
  return b.abs(x) * b.where(is_negative(b, y), b.tensor(-1, x.dtype()), 1);
}

// In these two, the rounding error of u cancels between the numerator and the denominator.
Value expm1(Builder& b, Value x) {
  const Value u = b.exp(x);
  const Value near_zero = b.where(b.ne(u, 1), (u - 1) * x / b.log(u), x);
  return b.where(b.ge(b.abs(x), 1), u - 1, near_zero);
}

Value log1p(Builder& b, Value x) {
  const Value u = 1 + x;
  const Value log = b.log(u);
  return b.where(b.ge(x, 1), log, b.where(b.ne(u, 1), log * (x / (u - 1)), x));
}

// Unlike a shift by pi / 2, this keeps its relative precision near the zeros.
Value cos(Builder& b, Value x) {
  const Value sine = b.sin(x);
  const Value half = b.sin(x * 0.5);
  const Value rough = 1 - 2 * half * half;
  return b.where(b.lt(b.abs(rough), 0.5) & b.lt(b.abs(x), 0x1p1023), b.sin(2 * x) / (2 * sine),
                 rough);
}

// float32's arctangent is a guess. What it misses is so small an angle that it equals its tangent.
Value atan(Builder& b, Value x) {
  x = b.clamp(x, -1e30, 1e30);
  const Value guess = b.cast(b.atan(b.cast(x, DType::float32)), x.dtype());
  const Value sine = b.sin(guess);
  const Value cosine = b.cos(guess);
  return guess + (x * cosine - sine) / (cosine + x * sine);
}

Value atan2(Builder& b, Value y, Value x) {
  const Value height = b.abs(y);
  const Value width = b.abs(x);
  // 0 / 0 and inf / inf have an angle too.
  const Value slope = b.where(b.eq(height, width), b.gt(height, 0), height / width);
  const Value angle = b.atan(slope);
  return b.copysign(b.where(is_negative(b, x), pi - angle, angle), y);
}

// By halves, as exp(x) overflows before cosh(x) does.
Value cosh(Builder& b, Value x) {
  const Value root = b.exp(b.abs(x) * 0.5);
  return root * 0.5 * root + 0.5 / root / root;
}

Value asinh(Builder& b, Value x) {
  const Value a = b.abs(x);
  const Value moderate = b.log1p(a + a * a / (1 + b.sqrt(1 + a * a)));
  return b.copysign(b.where(b.gt(a, kLarge), b.log(a) + ln2, moderate), x);
}

Value acosh(Builder& b, Value x) {
  return b.where(b.gt(x, kLarge), b.log(x) + ln2, b.log1p(x - 1 + b.sqrt(x - 1) * b.sqrt(x + 1)));
}

// Taylor's series, for |x| < 1/2.
Value erf_near_zero(Value x) {
  const Value square = x * x;
  const auto coefficient = [](int n) {
    return (n % 2 == 0 ? 2 : -2) * inv_sqrtpi / (std::tgamma(n + 1) * (2 * n + 1));
  };
  int n = x.dtype() == DType::float64 ? 12 : 6;
  Value sum = square * coefficient(n);
  while (--n > 0) sum = (sum + coefficient(n)) * square;
  return (sum + coefficient(0)) * x;
}

// erfc(|x|), for |x| >= 1/2: the trapezoidal rule of step h on its integral over the real line, and
// the residue of the integrand's pole. The relative error is exp(-(pi / h)^2).
Value erfc_of_magnitude(Builder& b, Value x) {
  const double h = x.dtype() == DType::float64 ? 0.5 : 0.75;
  const Value a = b.min(b.abs(x), 28);
  const Value square = a * a;
  Value sum = 0.5 / square;
  for (int k = 1; k * h < pi / h; ++k) {
    sum = sum + std::exp(-k * h * k * h) / (square + k * h * k * h);
  }
  const Value pole = b.where(b.lt(a, pi / h), 2 / (1 - b.exp(a * (2 * pi / h))), 0);
  return a * (2 * h / pi) * sum * b.exp(-square) + pole;
}

Value erf(Builder& b, Value x) {
  return b.where(b.ge(b.abs(x), 0.5), b.copysign(1 - erfc_of_magnitude(b, x), x), erf_near_zero(x));
}

Value erfc(Builder& b, Value x) {
  const Value tail = erfc_of_magnitude(b, x);
  return b.where(b.ge(b.abs(x), 0.5), b.where(b.lt(x, 0), 2 - tail, tail), 1 - erf_near_zero(x));
}

Value normal_cdf(Builder& b, Value x) { return 0.5 * (1 + b.erf(x * (1 / sqrt2))); }

Value tanh_gate(Builder& b, Value x) {
  return b.sigmoid(kGeluScale * x * (1 + kGeluCubic * x * x));
}

}  // namespace

Value by_formula(Builder& b, Primitive primitive, Value x, Value y) {
  switch (primitive) {
    case Primitive::trunc:
      return b.where(b.gt(x, 0), b.floor(x), b.ceil(x));
    case Primitive::copysign:
      return copysign(b, x, y);
    case Primitive::expm1:
      return expm1(b, x);
    case Primitive::log1p:
      return log1p(b, x);
    case Primitive::cos:
      return cos(b, x);
    case Primitive::tan:
      return b.sin(x) / b.cos(x);
    case Primitive::asin:
      return b.atan(x / b.sqrt((1 - x) * (1 + x)));
    case Primitive::acos:
      return 2 * b.atan(b.sqrt((1 - x) / (1 + x)));
    case Primitive::atan:
      return atan(b, x);
    case Primitive::atan2:
      return atan2(b, x, y);
    case Primitive::sinh:
      return b.tanh(x) * b.cosh(x);
    case Primitive::cosh:
      return cosh(b, x);
    case Primitive::asinh:
      return asinh(b, x);
    case Primitive::acosh:
      return acosh(b, x);
    case Primitive::atanh:
      return 0.5 * (b.log1p(x) - b.log1p(-x));
    case Primitive::erf:
      return erf(b, x);
    case Primitive::erfc:
      return erfc(b, x);
    case Primitive::gelu:
      return x * normal_cdf(b, x);
    case Primitive::gelu_slope:
      return normal_cdf(b, x) + x * b.exp(-0.5 * x * x) * (inv_sqrtpi / sqrt2);
    case Primitive::gelu_tanh:
      return x * tanh_gate(b, x);
    case Primitive::gelu_tanh_slope: {
      const Value gate = tanh_gate(b, x);
      return gate + x * (gate * (1 - gate)) * kGeluScale * (1 + 3 * kGeluCubic * x * x);
    }
    default:
      throw Unsupported("this dtype");
  }
}

}  // namespace ortbridge
