// Elementary functions of float32 vectors, good to a few units in the last place unless a comment
// says otherwise. NaN passes through all of them. Include after <hwy/highway.h>.
//
// The polynomials are minimax fits, with coefficients from the lowest degree up.

#if defined(ORTBRIDGE_MATH_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_MATH_INL_H
#undef ORTBRIDGE_MATH_INL_H
#else
#define ORTBRIDGE_MATH_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <limits>

#include "kernels/core/normal_pieces.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::math {
namespace hn = hwy::HWY_NAMESPACE;

namespace detail {

template <class D, class V, class... Rest>
HWY_INLINE V polynomial(D d, V x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return hn::Set(d, first);
  } else {
    return hn::MulAdd(polynomial(d, x, rest...), x, hn::Set(d, first));
  }
}

// Keeps NaN, as x86's own minimum does with its second operand.
template <class D, class V>
HWY_INLINE V at_most(D d, V x, float limit) {
#if HWY_ARCH_X86
  return hn::Min(hn::Set(d, limit), x);
#else
  return hn::IfThenElse(hn::Gt(x, hn::Set(d, limit)), hn::Set(d, limit), x);
#endif
}

// Adding this to a small float rounds it, and leaves the integer in the low bits.
inline constexpr float kRounder = 12582912.0f;

// x * 2^n for a whole n in [-126, 127].
template <class D, class V>
HWY_INLINE V scale([[maybe_unused]] D d, V x, V n) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return hn::MulByFloorPow2(x, n);
#else
  const auto biased =
      hn::BitCast(hn::RebindToUnsigned<D>(), hn::Add(n, hn::Set(d, kRounder + 127)));
  return hn::Mul(x, hn::BitCast(d, hn::ShiftLeft<23>(biased)));
#endif
}

template <class D, class V>
HWY_INLINE V rounded_product(D d, V x, float factor) {
  return hn::Sub(hn::MulAdd(x, hn::Set(d, factor), hn::Set(d, kRounder)), hn::Set(d, kRounder));
}

// Splits x into n ln 2 + r.
template <class D, class V>
HWY_INLINE V reduce(D d, V x, V& n) {
  n = rounded_product(d, x, 1.44269504f);
  const V r = hn::NegMulAdd(n, hn::Set(d, 0.693359375f), x);
  return hn::NegMulAdd(n, hn::Set(d, -2.12194440e-4f), r);
}

// (e^r - 1) / r for |r| <= ln 2 / 2.
template <class D, class V>
HWY_INLINE V exp_quotient(D d, V r) {
  return polynomial(d, r, 1.0f, 0.499999934f, 0.166665205f, 0.0416683899f, 0.00836873569f,
                    0.00138145602f);
}

// e^x for x >= -104.
template <class D, class V>
HWY_INLINE V exp_unless_tiny(D d, V x) {
  V n;
  const V r = reduce(d, at_most(d, x, 89.0f), n);
  const V fraction = hn::MulAdd(exp_quotient(d, r), r, hn::Set(d, 1.0f));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  return hn::MulByFloorPow2(fraction, n);
#else
  const V half = rounded_product(d, n, 0.5f);
  return scale(d, scale(d, fraction, half), hn::Sub(n, half));
#endif
}

// e^x - 1 for |x| < 87.
template <class D, class V>
HWY_INLINE V expm1_in_range(D d, V x) {
  V n;
  const V r = reduce(d, x, n);
  const V power = scale(d, hn::Set(d, 1.0f), n);
  return hn::MulAdd(hn::Mul(exp_quotient(d, r), r), power, hn::Sub(power, hn::Set(d, 1.0f)));
}

// 2^x for x in [-126, 127].
template <class D, class V>
HWY_INLINE V exp2_in_range(D d, V x) {
  const V n = rounded_product(d, x, 1.0f);
  const V fraction = polynomial(d, hn::Sub(x, n), 1.0f, 0.693146978f, 0.240222421f, 0.0555073375f,
                                0.00967151278f, 0.0013264727f);
  return scale(d, fraction, n);
}

// The chance that a standard normal variable exceeds t >= 0, within 1e-7.
template <class D, class V>
HWY_INLINE V normal_tail(D d, V t) {
  constexpr float kEnd = 6.5f;
  const V log2_tail = polynomial(d, at_most(d, t, kEnd), -1.0f, -1.15110609f, -0.459198247f,
                                 -0.0525310236f, 0.00711515517f, -0.000170788094f, -0.000179873756f,
                                 4.23241177e-05f, -4.28735688e-06f, 1.70633186e-07f);
  return hn::IfThenZeroElse(hn::Gt(t, hn::Set(d, kEnd)), exp2_in_range(d, log2_tail));
}

// Where one vector holds a coefficient of every piece, looking them up beats one long polynomial.
template <class D>
inline constexpr bool kHoldsPieces = hn::MaxLanes(D()) == Pieces::kCount;

// The function that is `pieces` at -x for x <= 0, and is symmetric about the point (0, 1/2).
template <class D, class V>
HWY_INLINE V by_pieces(D d, const Pieces& pieces, V x) {
  const V place = at_most(d, hn::Mul(hn::Abs(x), hn::Set(d, Pieces::kPerUnit)), Pieces::kCount - 1);
  const V rounded = hn::Add(place, hn::Set(d, kRounder));
  const V offset = hn::Sub(place, hn::Sub(rounded, hn::Set(d, kRounder)));
  const hn::RebindToSigned<D> di;
  const auto piece =
      hn::IndicesFromVec(d, hn::And(hn::BitCast(di, rounded), hn::Set(di, Pieces::kCount - 1)));
  V sum = hn::TableLookupLanes(hn::Load(d, pieces.coefficients[Pieces::kDegree]), piece);
#pragma GCC unroll 8
  for (int k = Pieces::kDegree - 1; k >= 0; --k) {
    sum = hn::MulAdd(sum, offset, hn::TableLookupLanes(hn::Load(d, pieces.coefficients[k]), piece));
  }
  return hn::MaskedSubOr(sum, hn::Gt(x, hn::Zero(d)), hn::Set(d, 1.0f), sum);
}

// 2 sqrt(2 / pi), and that times 0.044715.
inline constexpr float kGeluLinear = 1.59576912f;
inline constexpr float kGeluCubic = 0.0713548163f;

}  // namespace detail

// e^x for x <= 88, and 0 where that is below 2e-38: what a softmax needs, and cheaper than exp.
template <class D, class V>
HWY_INLINE V exp_bounded(D d, V x) {
  const auto vanishes = hn::Lt(x, hn::Set(d, -86.9f));
  V n;
  // Lanes that vanish are kept from underflowing, which costs some processors 100 cycles.
  const V r = detail::reduce(d, hn::IfThenZeroElse(vanishes, x), n);
  const V fraction = hn::MulAdd(detail::exp_quotient(d, r), r, hn::Set(d, 1.0f));
  return hn::IfThenZeroElse(vanishes, detail::scale(d, fraction, n));
}

template <class D, class V>
HWY_INLINE V exp(D d, V x) {
  const auto vanishes = hn::Lt(x, hn::Set(d, -104.0f));
  return hn::IfThenZeroElse(vanishes, detail::exp_unless_tiny(d, hn::IfThenZeroElse(vanishes, x)));
}

template <class D, class V>
HWY_INLINE V expm1(D d, V x) {
  const V limit = hn::Set(d, 20.0f);
  const V near = detail::expm1_in_range(d, hn::CopySign(detail::at_most(d, hn::Abs(x), 20.0f), x));
  const auto large = hn::Gt(x, limit);
  return hn::CopySign(hn::AllFalse(d, large) ? near : hn::IfThenElse(large, exp(d, x), near), x);
}

template <class D, class V>
HWY_INLINE V log(D d, V x) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const auto ordinary = hn::And(hn::Gt(x, hn::Zero(d)), hn::Lt(x, hn::Set(d, kInfinity)));
  V special = hn::IfThenElse(hn::Lt(x, hn::Zero(d)), hn::NaN(d), x);
  special = hn::IfThenElse(hn::Eq(x, hn::Zero(d)), hn::Set(d, -kInfinity), special);
  return hn::IfThenElse(ordinary, hn::Log(d, x), special);
}

template <class D, class V>
HWY_INLINE V log1p(D d, V x) {
  const V one = hn::Set(d, 1.0f);
  const V sum = hn::Add(x, one);
  // The quotient undoes the rounding of the sum.
  const V result = hn::Mul(log(d, sum), hn::Div(x, hn::Sub(sum, one)));
  return hn::IfThenElse(hn::Or(hn::Eq(sum, one), hn::Eq(x, hn::Inf(d))), x, result);
}

template <class D, class V>
HWY_INLINE V tanh(D d, V x) {
  const V t = detail::expm1_in_range(d, detail::at_most(d, hn::Abs(hn::Add(x, x)), 20.0f));
  return hn::CopySignToAbs(hn::Div(t, hn::Add(t, hn::Set(d, 2.0f))), x);
}

template <class D, class V>
HWY_INLINE V sigmoid(D d, V x) {
  const V one = hn::Set(d, 1.0f);
  const V odds = detail::exp_unless_tiny(d, hn::Neg(detail::at_most(d, x, 30.0f)));
  return hn::Div(one, hn::Add(one, odds));
}

template <class D, class V>
HWY_INLINE V erf(D d, V x) {
  const V t = hn::Abs(x);
  const V one = hn::Set(d, 1.0f);
  const V near =
      detail::polynomial(d, hn::Mul(x, x), 1.12837917f, -0.376126271f, 0.112836002f, -0.0268544446f,
                         0.00518953536f, -0.000802084144f, 7.88912007e-05f);
  const V tail = detail::normal_tail(d, hn::Mul(t, hn::Set(d, 1.41421356f)));
  const V far = hn::NegMulAdd(tail, hn::Set(d, 2.0f), one);
  return hn::CopySign(hn::IfThenElse(hn::Lt(t, one), hn::Mul(near, t), far), x);
}

// Within 1e-7, as is (1 + erf) / 2.
template <class D, class V>
HWY_INLINE V normal_cdf(D d, V x) {
  if constexpr (detail::kHoldsPieces<D>) return detail::by_pieces(d, kNormalTail, x);
  const V tail = detail::normal_tail(d, hn::Abs(x));
  return hn::IfThenElse(hn::Gt(x, hn::Zero(d)), hn::Sub(hn::Set(d, 1.0f), tail), tail);
}

template <class D, class V>
HWY_INLINE V gelu(D d, V x) {
  return hn::Mul(x, normal_cdf(d, x));
}

template <class D, class V>
HWY_INLINE V gelu_slope(D d, V x) {
  if constexpr (detail::kHoldsPieces<D>) {
    // As in eager PyTorch, the slope at infinity is NaN.
    return hn::MulAdd(x, hn::Zero(d), detail::by_pieces(d, kGeluSlopeTail, x));
  }
  // The density is 2^(-x^2 log2(e) / 2 - log2(2 pi) / 2).
  const V square = hn::Mul(x, x);
  const V power = hn::MulAdd(detail::at_most(d, square, 160.0f), hn::Set(d, -0.721347520f),
                             hn::Set(d, -1.32574806f));
  const V density =
      hn::IfThenZeroElse(hn::Gt(square, hn::Set(d, 160.0f)), detail::exp2_in_range(d, power));
  return hn::MulAdd(x, density, normal_cdf(d, x));
}

namespace detail {
// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
template <class D, class V>
HWY_INLINE V gelu_tanh_gate(D d, V x) {
  constexpr float kToBase2 = -1.44269504f;
  const V power =
      hn::Mul(x, polynomial(d, hn::Mul(x, x), kGeluLinear * kToBase2, kGeluCubic * kToBase2));
  const V one = hn::Set(d, 1.0f);
  const V bounded = hn::CopySign(at_most(d, hn::Abs(power), 60.0f), power);
  const V gate = hn::Div(one, hn::Add(one, exp2_in_range(d, bounded)));
  return hn::IfThenZeroElse(hn::Gt(power, hn::Set(d, 60.0f)), gate);
}
}  // namespace detail

template <class D, class V>
HWY_INLINE V gelu_tanh(D d, V x) {
  return hn::Mul(x, detail::gelu_tanh_gate(d, x));
}

template <class D, class V>
HWY_INLINE V gelu_tanh_slope(D d, V x) {
  const V gate = detail::gelu_tanh_gate(d, x);
  const V inner = detail::polynomial(d, hn::Mul(x, x), detail::kGeluLinear, 3 * detail::kGeluCubic);
  return hn::MulAdd(hn::Mul(x, hn::NegMulAdd(gate, gate, gate)), inner, gate);
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE::math
HWY_AFTER_NAMESPACE();

#endif
