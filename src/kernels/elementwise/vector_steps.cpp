// The steps that models spend their time in, a vector at a time.
#include <cmath>

#include "kernels/core/simd.h"
#include "kernels/elementwise/step.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/elementwise/vector_steps.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/math-inl.h"
#include "kernels/core/random-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using pointwise::Rows;
using pointwise::Step;
using pointwise::Tile;

template <class T>
using Tag = hn::CappedTag<T, pointwise::kSplatLanes>;

// Walks a row of one operand, in vectors as long as those of D.
template <class T, class D>
struct Reader {
  HWY_INLINE Reader(const Rows& rows, int64_t i)
      : at(rows.row<T>(i)), step(rows.advance * hn::MaxLanes(D())) {}
  HWY_INLINE auto next() {
    at += step;
    return hn::LoadU(hn::Rebind<T, D>(), at - step);
  }
  HWY_INLINE auto last(size_t count) const { return hn::LoadN(hn::Rebind<T, D>(), at, count); }

  const T* at;
  int64_t step;
};

template <class Function, class D, class Result, class... Readers>
HWY_INLINE void apply_row(Result* result, int64_t columns, Readers... readers) {
  const hn::Rebind<Result, D> to;
  constexpr int64_t kLanes = hn::MaxLanes(D());
  for (; columns >= kLanes; columns -= kLanes, result += kLanes) {
    hn::StoreU(Function::of(D(), readers.next()...), to, result);
  }
  if (columns > 0) hn::StoreN(Function::of(D(), readers.last(columns)...), to, result, columns);
}

// T is the widest of the types, and decides how many lanes there are.
template <class Function, class T, class Result, class First, class... Rest>
void apply(const Tile& shared) {
  using D = Tag<T>;
  // Copies, which writing the result cannot change.
  const int64_t rows = shared.rows;
  const int64_t columns = shared.columns;
  const int64_t stride = shared.result_stride;
  auto* result = static_cast<Result*>(shared.result);
  const Rows first = shared.operands[0];
  [[maybe_unused]] const Rows second = sizeof...(Rest) > 0 ? shared.operands[1] : Rows{};
  [[maybe_unused]] const Rows third = sizeof...(Rest) > 1 ? shared.operands[2] : Rows{};
  for (int64_t i = 0; i < rows; ++i, result += stride) {
    if constexpr (sizeof...(Rest) == 0) {
      apply_row<Function, D>(result, columns, Reader<First, D>(first, i));
    } else if constexpr (sizeof...(Rest) == 1) {
      apply_row<Function, D>(result, columns, Reader<First, D>(first, i), Reader<T, D>(second, i));
    } else {
      apply_row<Function, D>(result, columns, Reader<First, D>(first, i), Reader<T, D>(second, i),
                             Reader<T, D>(third, i));
    }
  }
}

template <class D, class M>
HWY_INLINE auto to_bools(D, M mask) {
  const hn::RebindToUnsigned<D> du;
  const hn::Rebind<uint8_t, D> bytes;
  const auto ones = hn::IfThenElseZero(hn::RebindMask(du, mask), hn::Set(du, 1));
  if constexpr (sizeof(hn::TFromD<D>) == 1) {
    return ones;
  } else {
    return hn::TruncateTo(bytes, ones);
  }
}

template <class D, class V>
HWY_INLINE auto is_false(D d, V bools) {
  const hn::RebindToUnsigned<D> du;
  if constexpr (sizeof(hn::TFromD<D>) == 1) {
    return hn::Eq(bools, hn::Zero(d));
  } else {
    return hn::RebindMask(d, hn::Eq(hn::PromoteTo(du, bools), hn::Zero(du)));
  }
}

// Highway reduces a large angle too coarsely, so the C library gets those.
template <class D, class V>
HWY_INLINE V periodic(D d, V x, V approximation, float (*exact)(float)) {
  constexpr float kLargest = HWY_NATIVE_FMA ? 8192 : 64;
  if (HWY_LIKELY(hn::AllTrue(d, hn::Lt(hn::Abs(x), hn::Set(d, kLargest))))) return approximation;
  float lanes[hn::MaxLanes(D())];
  hn::StoreU(x, d, lanes);
  for (float& lane : lanes) lane = exact(lane);
  return hn::LoadU(d, lanes);
}

// The logarithm is taken in float64, as the exponent magnifies its error.
template <class D, class V>
HWY_INLINE V power(D d, V x, V y) {
  const hn::Half<D> half;
  const hn::Repartition<double, D> wide;
  const auto is_positive = hn::And(hn::Gt(x, hn::Zero(d)), hn::IsFinite(x));
  const auto is_zero = hn::AndNot(hn::IsNegative(x), hn::And(hn::Eq(x, hn::Zero(d)), hn::Gt(y, x)));
  if (HWY_UNLIKELY(!hn::AllTrue(d, hn::And(hn::Or(is_positive, is_zero), hn::IsFinite(y))))) {
    float bases[hn::MaxLanes(D())];
    float exponents[hn::MaxLanes(D())];
    hn::StoreU(x, d, bases);
    hn::StoreU(y, d, exponents);
    for (size_t i = 0; i < hn::MaxLanes(d); ++i) bases[i] = powf(bases[i], exponents[i]);
    return hn::LoadU(d, bases);
  }
  const auto limit = hn::Set(wide, 200);
  auto low = hn::Mul(hn::Log(wide, hn::PromoteLowerTo(wide, x)), hn::PromoteLowerTo(wide, y));
  auto high = hn::Mul(hn::Log(wide, hn::PromoteUpperTo(wide, x)), hn::PromoteUpperTo(wide, y));
  low = hn::Exp(wide, hn::Clamp(low, hn::Neg(limit), limit));
  high = hn::Exp(wide, hn::Clamp(high, hn::Neg(limit), limit));
  return hn::IfThenZeroElse(is_zero,
                            hn::Combine(d, hn::DemoteTo(half, high), hn::DemoteTo(half, low)));
}

// Highway's float64 functions hold from `low` to `high`. The C library gets the rest, and NaN.
template <class D, class V>
HWY_INLINE V within(D d, V x, double low, double high, V approximation, double (*exact)(double)) {
  const auto inside = hn::And(hn::Ge(x, hn::Set(d, low)), hn::Le(x, hn::Set(d, high)));
  if (HWY_LIKELY(hn::AllTrue(d, inside))) return approximation;
  double lanes[hn::MaxLanes(D())];
  hn::StoreU(x, d, lanes);
  for (double& lane : lanes) lane = exact(lane);
  return hn::IfThenElse(inside, approximation, hn::LoadU(d, lanes));
}

inline double exact_sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

// Lambdas would not get the target's attributes, so each function is a class.
#define ORTBRIDGE_FUNCTION(Name, result, ...)                      \
  struct Name {                                                    \
    template <class D, class V>                                    \
    static HWY_INLINE auto of([[maybe_unused]] D d, __VA_ARGS__) { \
      return result;                                               \
    }                                                              \
  }
#define ORTBRIDGE_UNARY(Name, result) ORTBRIDGE_FUNCTION(Name, result, V x)
#define ORTBRIDGE_BINARY(Name, result) ORTBRIDGE_FUNCTION(Name, result, V x, V y)

ORTBRIDGE_UNARY(Neg, hn::Neg(x));
ORTBRIDGE_UNARY(Abs, hn::Abs(x));
ORTBRIDGE_UNARY(Floor, hn::Floor(x));
ORTBRIDGE_UNARY(Ceil, hn::Ceil(x));
ORTBRIDGE_UNARY(Round, hn::Round(x));
ORTBRIDGE_UNARY(Trunc, hn::Trunc(x));
ORTBRIDGE_UNARY(Sqrt, hn::Sqrt(x));
ORTBRIDGE_UNARY(Rsqrt, hn::Div(hn::Set(d, 1), hn::Sqrt(x)));
ORTBRIDGE_UNARY(Sin, periodic(d, x, hn::Sin(d, x), sinf));
ORTBRIDGE_UNARY(Cos, periodic(d, x, hn::Cos(d, x), cosf));
ORTBRIDGE_UNARY(Exp, math::exp(d, x));
ORTBRIDGE_UNARY(Expm1, math::expm1(d, x));
ORTBRIDGE_UNARY(Log, math::log(d, x));
ORTBRIDGE_UNARY(Log1P, math::log1p(d, x));
ORTBRIDGE_UNARY(Tanh, math::tanh(d, x));
ORTBRIDGE_UNARY(Erf, math::erf(d, x));
ORTBRIDGE_UNARY(Sigmoid, math::sigmoid(d, x));
ORTBRIDGE_UNARY(Gelu, math::gelu(d, x));
ORTBRIDGE_UNARY(GeluSlope, math::gelu_slope(d, x));
ORTBRIDGE_UNARY(GeluTanh, math::gelu_tanh(d, x));
ORTBRIDGE_UNARY(GeluTanhSlope, math::gelu_tanh_slope(d, x));
ORTBRIDGE_UNARY(Tan, periodic(d, x, hn::Div(hn::Sin(d, x), hn::Cos(d, x)), tanf));
ORTBRIDGE_UNARY(WideExp, within(d, x, -700, 700, hn::Exp(d, x), std::exp));
ORTBRIDGE_UNARY(WideLog, within(d, x, 1e-300, 1e300, hn::Log(d, x), std::log));
ORTBRIDGE_UNARY(WideTanh, within(d, x, -1e300, 1e300, hn::Tanh(d, x), std::tanh));
ORTBRIDGE_UNARY(WideSigmoid,
                within(d, x, -700, 700,
                       hn::Div(hn::Set(d, 1), hn::Add(hn::Set(d, 1), hn::Exp(d, hn::Neg(x)))),
                       exact_sigmoid));
ORTBRIDGE_BINARY(Pow, power(d, x, y));
ORTBRIDGE_BINARY(Add, hn::Add(x, y));
ORTBRIDGE_BINARY(Sub, hn::Sub(x, y));
ORTBRIDGE_BINARY(Mul, hn::Mul(x, y));
ORTBRIDGE_BINARY(Div, hn::Div(x, y));
ORTBRIDGE_BINARY(Max, hn::IfThenElse(hn::Or(hn::Gt(x, y), hn::IsNaN(x)), x, y));
ORTBRIDGE_BINARY(Min, hn::IfThenElse(hn::Or(hn::Lt(x, y), hn::IsNaN(x)), x, y));
ORTBRIDGE_BINARY(Copysign, hn::CopySign(x, y));
ORTBRIDGE_BINARY(Eq, to_bools(d, hn::Eq(x, y)));
// Highway's Ne is false for NaN on some targets.
ORTBRIDGE_BINARY(Ne, to_bools(d, hn::Not(hn::Eq(x, y))));
ORTBRIDGE_BINARY(Lt, to_bools(d, hn::Lt(x, y)));
ORTBRIDGE_BINARY(Le, to_bools(d, hn::Le(x, y)));
ORTBRIDGE_UNARY(Not, to_bools(d, is_false(d, x)));
ORTBRIDGE_BINARY(And, hn::Min(hn::Min(x, y), hn::Set(d, 1)));
ORTBRIDGE_BINARY(Or, hn::Min(hn::Or(x, y), hn::Set(d, 1)));
ORTBRIDGE_UNARY(Widen, hn::PromoteTo(d, x));
ORTBRIDGE_UNARY(FromBool, hn::IfThenZeroElse(is_false(d, x), hn::Set(d, 1)));

template <class T>
struct Narrow {
  template <class D, class V>
  static HWY_INLINE auto of(D, V x) {
    return hn::DemoteTo(hn::Rebind<T, D>(), x);
  }
};

struct Where {
  template <class D, class Bools, class V>
  static HWY_INLINE V of(D d, Bools condition, V x, V y) {
    return hn::IfThenElse(is_false(d, condition), y, x);
  }
};

#define ORTBRIDGE_CASE(name, Name, ...) \
  case Primitive::name:                 \
    return apply<Name, T, __VA_ARGS__>

template <class T>
Step number_step(Primitive primitive) {
  switch (primitive) {
    ORTBRIDGE_CASE(add, Add, T, T, T);
    ORTBRIDGE_CASE(sub, Sub, T, T, T);
    ORTBRIDGE_CASE(mul, Mul, T, T, T);
    ORTBRIDGE_CASE(eq, Eq, uint8_t, T, T);
    ORTBRIDGE_CASE(ne, Ne, uint8_t, T, T);
    ORTBRIDGE_CASE(lt, Lt, uint8_t, T, T);
    ORTBRIDGE_CASE(le, Le, uint8_t, T, T);
    ORTBRIDGE_CASE(where, Where, T, uint8_t, T, T);
    default:
      return nullptr;
  }
}

template <class T>
Step real_step(Primitive primitive) {
  switch (primitive) {
    ORTBRIDGE_CASE(div, Div, T, T, T);
    ORTBRIDGE_CASE(max, Max, T, T, T);
    ORTBRIDGE_CASE(min, Min, T, T, T);
    ORTBRIDGE_CASE(neg, Neg, T, T);
    ORTBRIDGE_CASE(abs, Abs, T, T);
    ORTBRIDGE_CASE(sqrt, Sqrt, T, T);
    default:
      return number_step<T>(primitive);
  }
}

Step float_step(Primitive primitive) {
  using T = float;
  switch (primitive) {
    ORTBRIDGE_CASE(pow, Pow, T, T, T);
    ORTBRIDGE_CASE(tan, Tan, T, T);
    ORTBRIDGE_CASE(copysign, Copysign, T, T, T);
    ORTBRIDGE_CASE(floor, Floor, T, T);
    ORTBRIDGE_CASE(ceil, Ceil, T, T);
    ORTBRIDGE_CASE(round, Round, T, T);
    ORTBRIDGE_CASE(trunc, Trunc, T, T);
    ORTBRIDGE_CASE(rsqrt, Rsqrt, T, T);
    ORTBRIDGE_CASE(sin, Sin, T, T);
    ORTBRIDGE_CASE(cos, Cos, T, T);
    ORTBRIDGE_CASE(exp, Exp, T, T);
    ORTBRIDGE_CASE(expm1, Expm1, T, T);
    ORTBRIDGE_CASE(log, Log, T, T);
    ORTBRIDGE_CASE(log1p, Log1P, T, T);
    ORTBRIDGE_CASE(tanh, Tanh, T, T);
    ORTBRIDGE_CASE(erf, Erf, T, T);
    ORTBRIDGE_CASE(sigmoid, Sigmoid, T, T);
    ORTBRIDGE_CASE(gelu, Gelu, T, T);
    ORTBRIDGE_CASE(gelu_slope, GeluSlope, T, T);
    ORTBRIDGE_CASE(gelu_tanh, GeluTanh, T, T);
    ORTBRIDGE_CASE(gelu_tanh_slope, GeluTanhSlope, T, T);
    default:
      return real_step<T>(primitive);
  }
}

Step double_step(Primitive primitive) {
  using T = double;
  switch (primitive) {
    ORTBRIDGE_CASE(exp, WideExp, T, T);
    ORTBRIDGE_CASE(log, WideLog, T, T);
    ORTBRIDGE_CASE(tanh, WideTanh, T, T);
    ORTBRIDGE_CASE(sigmoid, WideSigmoid, T, T);
    default:
      return real_step<T>(primitive);
  }
}

Step logical_step(Primitive primitive) {
  using T = uint8_t;
  switch (primitive) {
    ORTBRIDGE_CASE(bit_not, Not, T, T);
    ORTBRIDGE_CASE(bit_and, And, T, T, T);
    ORTBRIDGE_CASE(bit_or, Or, T, T, T);
    default:
      return nullptr;
  }
}

template <class Half>
Step half_cast(bool widens) {
  return widens ? apply<Widen, float, float, Half> : apply<Narrow<Half>, float, Half, float>;
}

Step cast_step(DType from, DType to) {
  const bool widens = to == DType::float32;
  if (!widens && from != DType::float32) return nullptr;
  const DType other = widens ? from : to;
  if (other == DType::bfloat16) return half_cast<hwy::bfloat16_t>(widens);
#if HWY_TARGET != HWY_SSE2  // Its emulation of float16 loses infinities.
  if (other == DType::float16) return half_cast<hwy::float16_t>(widens);
#endif
  return from == DType::boolean ? apply<FromBool, float, float, uint8_t> : nullptr;
}

Step find_step(Primitive primitive, DType from, DType to) {
  if (primitive == Primitive::cast) return cast_step(from, to);
  switch (from) {
    case DType::float32:
      return float_step(primitive);
    case DType::float64:
      return double_step(primitive);
    case DType::int64:
      return number_step<int64_t>(primitive);
    case DType::boolean:
      return logical_step(primitive);
    case DType::float16:
    case DType::bfloat16:
      return primitive == Primitive::where
                 ? apply<Where, uint16_t, uint16_t, uint8_t, uint16_t, uint16_t>
                 : nullptr;
    default:
      return nullptr;
  }
}

void fill_random_tile(const Tile& tile, int64_t seed, const Rectangle& positions,
                      double drop_rate) {
  const Tag<float> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  const random::Stream stream(seed);
  const auto rate = static_cast<float>(drop_rate);
  const auto factor = hn::Set(d, drop_rate < 1 ? static_cast<float>(1 / (1 - drop_rate)) : 0.0f);
  const int64_t columns = tile.columns;
  const int64_t step = positions.column_stride;
  for (int64_t i = 0; i < tile.rows; ++i) {
    float* result = tile.result_row<float>(i);
    int64_t first = positions.from(i, 0).offset;
    for (int64_t j = 0; j < columns; j += kLanes, first += kLanes * step) {
      const auto numbers =
          rate < 0 ? random_uniform(d, stream, first, step)
                   : hn::IfThenElseZero(dropout_keeps(d, stream, rate, first, step), factor);
      if (HWY_LIKELY(j + kLanes <= columns)) {
        hn::StoreU(numbers, d, result + j);
      } else {
        hn::StoreN(numbers, d, result + j, columns - j);
      }
    }
  }
}

#undef ORTBRIDGE_CASE
#undef ORTBRIDGE_BINARY
#undef ORTBRIDGE_UNARY
#undef ORTBRIDGE_FUNCTION

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels::pointwise {

Step vector_step([[maybe_unused]] Simd target, Primitive primitive, DType from, DType to) {
#if HWY_ARCH_X86_64
  if (target == Simd::avx512) return N_AVX3::find_step(primitive, from, to);
  if (target == Simd::avx2) return N_AVX2::find_step(primitive, from, to);
#endif
  return HWY_STATIC_DISPATCH(find_step)(primitive, from, to);
}

void fill_random(const Tile& tile, int64_t seed, const Rectangle& positions, double drop_rate) {
  ORTBRIDGE_DISPATCH(fill_random_tile)(tile, seed, positions, drop_rate);
}

}  // namespace ortbridge::kernels::pointwise
#endif
