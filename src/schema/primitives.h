// The elementwise operations that lowerings are written in, with PyTorch's semantics. The compiler
// calls them "pointwise.<name>"; the Pointwise kernel runs chains of them.
//
// Operands broadcast and share one dtype, but for the condition of `where`. float16 and bfloat16
// appear only in `cast` and `where`. Integer arithmetic wraps.
#pragma once

#include <string_view>

namespace ortbridge {

// Each list calls X(name, operands), and the last also gives a formula.
// clang-format off
#define ORTBRIDGE_PRIMITIVES(X)                                                                  \
  /* Any dtype. A cast to the same dtype is a copy. */                                           \
  X(cast, 1) X(where, 3) ORTBRIDGE_ARITHMETIC(X)

// The builder has a method for each of these.
#define ORTBRIDGE_ARITHMETIC(X)                                                                  \
  X(eq, 2) X(ne, 2) X(lt, 2) X(le, 2)                                                            \
  /* Numbers. `div` truncates integers, and `max` and `min` pass NaN on. Integer division by */  \
  /* zero is an error. `fmod` takes the dividend's sign and `remainder` the divisor's. */        \
  X(neg, 1) X(abs, 1) X(add, 2) X(sub, 2) X(mul, 2) X(div, 2) X(floor_div, 2) X(fmod, 2)         \
  X(remainder, 2) X(pow, 2) X(max, 2) X(min, 2)                                                  \
  /* Integers; the first four are also the logical operations on bool. */                        \
  X(bit_not, 1) X(bit_and, 2) X(bit_or, 2) X(bit_xor, 2) X(shift_left, 2) X(shift_right, 2)      \
  /* Floats, from here on. `round` takes halves to the even number. */                           \
  X(floor, 1) X(ceil, 1) X(round, 1) X(trunc, 1)                                                 \
  ORTBRIDGE_LIBRARY_PRIMITIVES(X) ORTBRIDGE_FORMULA_PRIMITIVES(X) X(rsqrt, 1)                    \
  /* GELU, exact and by tanh, and the derivative of each. */                                     \
  X(gelu, 1) X(gelu_slope, 1) X(gelu_tanh, 1) X(gelu_tanh_slope, 1)

// The processor and a GPU both get their code for the next two lists from the rows alone.

// The C library's function of that name.
#define ORTBRIDGE_LIBRARY_PRIMITIVES(X)                                                          \
  X(sqrt, 1) X(exp, 1) X(expm1, 1) X(log, 1) X(log1p, 1) X(sin, 1) X(cos, 1) X(tan, 1)           \
  X(asin, 1) X(acos, 1) X(atan, 1) X(atan2, 2) X(sinh, 1) X(cosh, 1) X(tanh, 1) X(asinh, 1)      \
  X(acosh, 1) X(atanh, 1) X(erf, 1) X(erfc, 1) X(copysign, 2)

// An expression in x and y, which are of the type T. It may call the list above.
#define ORTBRIDGE_FORMULA_PRIMITIVES(X)                                                          \
  X(sigmoid, 1, 1 / (1 + exp(-x)))

// clang-format on

enum class Primitive {
#define ORTBRIDGE_ENTRY(name, operands, ...) name,
  ORTBRIDGE_PRIMITIVES(ORTBRIDGE_ENTRY)
#undef ORTBRIDGE_ENTRY
};

struct PrimitiveInfo {
  Primitive id;
  std::string_view name;
  int operands;
};

inline constexpr PrimitiveInfo kPrimitives[] = {
#define ORTBRIDGE_ENTRY(name, operands, ...) {Primitive::name, #name, operands},
    ORTBRIDGE_PRIMITIVES(ORTBRIDGE_ENTRY)
#undef ORTBRIDGE_ENTRY
};

}  // namespace ortbridge
