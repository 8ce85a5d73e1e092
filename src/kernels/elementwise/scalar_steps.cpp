// Every primitive for every dtype, an element at a time, as eager PyTorch computes it.
#include <hwy/base.h>

#include <cmath>
#include <limits>
#include <numbers>
#include <utility>

#include "kernels/core/operator.h"
#include "kernels/elementwise/step.h"

namespace ortbridge::kernels::pointwise {
namespace {

// Any byte but 0 is true. A `bool` that held another byte would be undefined.
enum class Bool : uint8_t {};
constexpr Bool truth(bool x) { return static_cast<Bool>(x); }
constexpr bool holds(Bool x) { return x != Bool{}; }

template <class T>
constexpr bool kIsHalf = hwy::IsSpecialFloat<T>();

template <auto function, class Result, class... Operands, size_t... k>
void apply(const Tile& shared, std::index_sequence<k...>) {
  const Tile tile = shared;  // A copy, which writing the result cannot change.
  for (int64_t i = 0; i < tile.rows; ++i) {
    Result* result = tile.result_row<Result>(i);
    for (int64_t j = 0; j < tile.columns; ++j) {
      result[j] = static_cast<Result>(
          function(tile.operands[k].template row<Operands>(i)[j * tile.operands[k].advance]...));
    }
  }
}

template <class Result, class... Operands, class Function>
Step step(Function) {
  return [](const Tile& tile) {
    apply<Function{}, Result, Operands...>(tile, std::index_sequence_for<Operands...>());
  };
}

// C++ leaves a float out of range undefined. PyTorch on x86 gives the least integer.
template <class Integer, class Float>
Integer truncated(Float x) {
  constexpr Integer kLeast = std::numeric_limits<Integer>::min();
  return x >= Float(kLeast) && x < -Float(kLeast) ? static_cast<Integer>(x) : kLeast;
}

template <class To, class From>
To convert(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else if constexpr (std::is_same_v<From, Bool>) {
    return convert<To>(int32_t{holds(x)});
  } else if constexpr (kIsHalf<From>) {
    return convert<To>(hwy::ConvertScalarTo<float>(x));
  } else if constexpr (std::is_same_v<To, Bool>) {
    return truth(x != 0);
  } else if constexpr (kIsHalf<To>) {
    return hwy::ConvertScalarTo<To>(static_cast<float>(x));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    constexpr bool kWide = sizeof(To) == 8 || std::is_unsigned_v<To>;
    return static_cast<To>(truncated<std::conditional_t<kWide, int64_t, int32_t>>(x));
  } else {
    return static_cast<To>(x);
  }
}

template <class Visitor>
Step visit(DType dtype, Visitor visitor) {
  // clang-format off
  switch (dtype) {
    case DType::float32: return visitor(float{});
    case DType::float64: return visitor(double{});
    case DType::float16: return visitor(hwy::float16_t{});
    case DType::bfloat16: return visitor(hwy::bfloat16_t{});
    case DType::int64: return visitor(int64_t{});
    case DType::int32: return visitor(int32_t{});
    case DType::int16: return visitor(int16_t{});
    case DType::int8: return visitor(int8_t{});
    case DType::uint8: return visitor(uint8_t{});
    case DType::boolean: return visitor(Bool{});
    default: return nullptr;
  }
  // clang-format on
}

// Unsigned arithmetic wraps, where signed overflow is undefined.
constexpr uint64_t wrap(int64_t x) { return static_cast<uint64_t>(x); }

// Dividing the least integer by -1 traps, so that divisor is set apart.
int64_t quotient(int64_t x, int64_t y) {
  require(y != 0, "ZeroDivisionError: integer division or modulo by zero");
  return y == -1 ? static_cast<int64_t>(-wrap(x)) : x / y;
}

int64_t rest(int64_t x, int64_t y) {
  return static_cast<int64_t>(wrap(x) - wrap(quotient(x, y)) * wrap(y));
}

template <class T>
bool rounds_up(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent % 2 == 0 ? 1 : base) : 0;
  uint64_t result = 1;
  for (uint64_t square = wrap(base); exponent != 0; exponent /= 2, square *= square) {
    if (exponent % 2 != 0) result *= square;
  }
  return static_cast<int64_t>(result);
}

// Python's x // y, which agrees with x % y where floor(x / y) may not.
template <class T>
T floor_quotient(T x, T y) {
  if (y == 0) return x / y;
  const T left = std::fmod(x, y);
  const T near = (x - left) / y - (rounds_up(left, y) ? 1 : 0);
  if (near == 0) return std::copysign(T{0}, x / y);
  const T whole = std::floor(near);
  return near - whole > T{0.5} ? whole + 1 : whole;
}

template <class T>
T normal_cdf(T x) {
  return std::erfc(-x / std::numbers::sqrt2_v<T>) / 2;
}

template <class T>
T normal_density(T x) {
  return std::exp(-x * x / 2) * std::numbers::inv_sqrtpi_v<T> / std::numbers::sqrt2_v<T>;
}

#define ORTBRIDGE_USING(name, operands) using std::name;
ORTBRIDGE_LIBRARY_PRIMITIVES(ORTBRIDGE_USING)

#define ORTBRIDGE_PARAMETERS_1 T x
#define ORTBRIDGE_PARAMETERS_2 T x, T y
#define ORTBRIDGE_FUNCTION(name, operands, formula) \
  template <class T>                                \
  T name(ORTBRIDGE_PARAMETERS_##operands) {         \
    return formula;                                 \
  }
ORTBRIDGE_FORMULA_PRIMITIVES(ORTBRIDGE_FUNCTION)

template <class T>
constexpr T kGeluScale = 2 * std::numbers::sqrt2_v<T> * std::numbers::inv_sqrtpi_v<T>;
template <class T>
constexpr T kGeluCubic = T(0.044715);

template <class T>
T gelu_gate(T x) {
  return sigmoid(kGeluScale<T> * (x + kGeluCubic<T> * x * x * x));
}

template <class T>
T gelu_tanh_slope(T x) {
  const T gate = gelu_gate(x);
  return gate + x * gate * (1 - gate) * kGeluScale<T> * (1 + 3 * kGeluCubic<T> * x * x);
}

#define ORTBRIDGE_UNARY(name, result) \
  case Primitive::name:               \
    return step<T, T>([](T x) { return result; })
#define ORTBRIDGE_BINARY(name, result) \
  case Primitive::name:                \
    return step<T, T, T>([](T x, T y) { return result; })
#define ORTBRIDGE_CALL_1(name) ORTBRIDGE_UNARY(name, name(x));
#define ORTBRIDGE_CALL_2(name) ORTBRIDGE_BINARY(name, name(x, y));
#define ORTBRIDGE_CALL(name, operands, ...) ORTBRIDGE_CALL_##operands(name)

template <class T>
Step float_step(Primitive primitive) {
  switch (primitive) {
    ORTBRIDGE_UNARY(neg, -x);
    ORTBRIDGE_BINARY(add, x + y);
    ORTBRIDGE_BINARY(sub, x - y);
    ORTBRIDGE_BINARY(mul, x * y);
    ORTBRIDGE_BINARY(div, x / y);
    ORTBRIDGE_BINARY(floor_div, floor_quotient(x, y));
    ORTBRIDGE_BINARY(fmod, std::fmod(x, y));
    ORTBRIDGE_BINARY(remainder,
                     rounds_up(std::fmod(x, y), y) ? std::fmod(x, y) + y : std::fmod(x, y));
    ORTBRIDGE_BINARY(pow, std::pow(x, y));
    ORTBRIDGE_BINARY(max, x > y || std::isnan(x) ? x : y);
    ORTBRIDGE_BINARY(min, x < y || std::isnan(x) ? x : y);
    ORTBRIDGE_UNARY(round, std::nearbyint(x));
    ORTBRIDGE_UNARY(rsqrt, 1 / std::sqrt(x));
    ORTBRIDGE_UNARY(gelu, x * normal_cdf(x));
    ORTBRIDGE_UNARY(gelu_slope, normal_cdf(x) + x * normal_density(x));
    ORTBRIDGE_UNARY(gelu_tanh, x * gelu_gate(x));
    ORTBRIDGE_UNARY(gelu_tanh_slope, gelu_tanh_slope(x));
    ORTBRIDGE_UNARY(abs, std::abs(x));
    ORTBRIDGE_UNARY(floor, std::floor(x));
    ORTBRIDGE_UNARY(ceil, std::ceil(x));
    ORTBRIDGE_UNARY(trunc, std::trunc(x));
    ORTBRIDGE_LIBRARY_PRIMITIVES(ORTBRIDGE_CALL)
    ORTBRIDGE_FORMULA_PRIMITIVES(ORTBRIDGE_CALL)
    default:
      return nullptr;
  }
}

template <class T>
Step integer_step(Primitive primitive) {
  constexpr uint64_t kBits = 8 * sizeof(T);
  switch (primitive) {
    ORTBRIDGE_UNARY(neg, -wrap(x));
    ORTBRIDGE_UNARY(abs, x > 0 ? wrap(x) : -wrap(x));
    ORTBRIDGE_BINARY(add, wrap(x) + wrap(y));
    ORTBRIDGE_BINARY(sub, wrap(x) - wrap(y));
    ORTBRIDGE_BINARY(mul, wrap(x) * wrap(y));
    ORTBRIDGE_BINARY(div, quotient(x, y));
    ORTBRIDGE_BINARY(floor_div, quotient(x, y) - rounds_up<int64_t>(rest(x, y), y));
    ORTBRIDGE_BINARY(fmod, rest(x, y));
    ORTBRIDGE_BINARY(remainder, rest(x, y) + (rounds_up<int64_t>(rest(x, y), y) ? y : 0));
    ORTBRIDGE_BINARY(pow, power(x, y));
    ORTBRIDGE_BINARY(max, std::max(x, y));
    ORTBRIDGE_BINARY(min, std::min(x, y));
    ORTBRIDGE_UNARY(bit_not, ~x);
    ORTBRIDGE_BINARY(bit_and, x & y);
    ORTBRIDGE_BINARY(bit_or, x | y);
    ORTBRIDGE_BINARY(bit_xor, x ^ y);
    ORTBRIDGE_BINARY(shift_left, wrap(y) < kBits ? wrap(x) << y : 0);
    ORTBRIDGE_BINARY(shift_right, int64_t{x} >> (wrap(y) < kBits ? y : 63));
    default:
      return nullptr;
  }
}

Step logical_step(Primitive primitive) {
  using T = Bool;
  switch (primitive) {
    ORTBRIDGE_UNARY(bit_not, !holds(x));
    ORTBRIDGE_BINARY(bit_and, holds(x) && holds(y));
    ORTBRIDGE_BINARY(bit_or, holds(x) || holds(y));
    ORTBRIDGE_BINARY(bit_xor, holds(x) != holds(y));
    default:
      return nullptr;
  }
}

template <class T>
Step comparison(Primitive primitive) {
  switch (primitive) {
    case Primitive::eq:
      return step<Bool, T, T>([](T x, T y) { return x == y; });
    case Primitive::ne:
      return step<Bool, T, T>([](T x, T y) { return x != y; });
    case Primitive::lt:
      return step<Bool, T, T>([](T x, T y) { return x < y; });
    case Primitive::le:
      return step<Bool, T, T>([](T x, T y) { return x <= y; });
    default:
      return nullptr;
  }
}

template <class From>
Step cast_step(DType to) {
  return visit(to,
               []<class To>(To) { return step<To, From>([](From x) { return convert<To>(x); }); });
}

template <class T>
Step step_of(Primitive primitive, DType from, DType to) {
  if (primitive == Primitive::cast) return cast_step<T>(to);
  if constexpr (!kIsHalf<T>) {
    if (const Step found = comparison<T>(primitive)) return to == DType::boolean ? found : nullptr;
  }
  if (from != to) return nullptr;
  if (primitive == Primitive::where) {
    return step<T, Bool, T, T>([](Bool condition, T x, T y) { return holds(condition) ? x : y; });
  }
  if constexpr (kIsHalf<T>) {
    return nullptr;
  } else if constexpr (std::is_floating_point_v<T>) {
    return float_step<T>(primitive);
  } else if constexpr (std::is_integral_v<T>) {
    return integer_step<T>(primitive);
  } else {
    return logical_step(primitive);
  }
}

}  // namespace

Step scalar_step(Primitive primitive, DType from, DType to) {
  return visit(from, [&]<class T>(T) { return step_of<T>(primitive, from, to); });
}

}  // namespace ortbridge::kernels::pointwise
