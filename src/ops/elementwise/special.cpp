// The functions of torch.special that need a loop, and so a kernel of their own.
#include "ops/registry.h"

namespace ortbridge {
namespace {

Value special(Builder& b, const std::string& function, Value x, Value y = {}) {
  Values inputs{x};
  if (y) {
    const Shape shape = broadcast(x.shape(), y.shape());
    inputs = {b.expand(x, shape), b.expand(y, shape)};
  }
  return b.fused("Special", inputs, {inputs[0].type()}, {{"function", function}})[0];
}

Value operand_at(const Call& call, size_t index) {
  return call.operand(call.name_at(index), widened(call.result().dtype));
}

Lower unary(const char* function) {
  return [=](Builder& b, const Call& call) -> Values {
    return {special(b, function, operand_at(call, 0))};
  };
}

// Eager is off by up to 7e-7 in these, which float64 would show.
Lower single_precision(const char* function) {
  return [=](Builder& b, const Call& call) {
    unsupported_if(call.result().dtype == DType::float64, "float64");
    return unary(function)(b, call);
  };
}

Lower binary(const char* function) {
  return [=](Builder& b, const Call& call) -> Values {
    return {special(b, function, operand_at(call, 0), operand_at(call, 1))};
  };
}

Lower shifted(const char* function) {
  return [=](Builder& b, const Call& call) -> Values {
    return {special(b, function, 2 * operand_at(call, 0) - 1, operand_at(call, 1))};
  };
}

Values polygamma(Builder& b, const Call& call) {
  const Value x = operand_at(call, 1);
  if (call.integer("n") == 1 && x.dtype() == DType::float32) {
    return {special(b, "trigamma_float32", x)};
  }
  return {special(b, "polygamma", x, operand_at(call, 0))};
}

Values spherical_bessel_j0(Builder& b, const Call& call) {
  const Value x = operand_at(call, 0);
  return {b.where(b.eq(x, 0), 1, b.where(b.eq(1 / x, 0), 0, b.sin(x) / x))};
}

Values nextafter(Builder& b, const Call& call) {
  const DType dtype = call.result().dtype;
  const std::string suffix = dtype == DType::float64 ? "" : "_" + std::string(name_of(dtype));
  return {special(b, "nextafter" + suffix, operand_at(call, 0), operand_at(call, 1))};
}

Values frexp(Builder& b, const Call& call) {
  const Value x = operand_at(call, 0);
  return {special(b, "mantissa", x), special(b, "exponent", x)};
}

Values gcd_or_lcm(Builder& b, const Call& call) {
  const DType dtype = call.result().dtype;
  unsupported_if(!is_integer(dtype), "other than integers");
  const Value x = call.operand("self", dtype), y = call.operand("other", dtype);
  const Value divisor = special(b, "gcd", b.cast(x, DType::int64), b.cast(y, DType::int64));
  if (call.is("aten.gcd")) return {divisor};
  // Eager takes the size of a product that has wrapped, in 32 bits or more.
  const DType wide = dtype == DType::int64 ? dtype : DType::int32;
  const Value share = b.cast(x, DType::int64) / b.where(b.eq(divisor, 0), 1, divisor);
  return {b.abs(b.cast(share, wide) * b.cast(y, wide))};
}

const Lowering kLowerings[] = {
    {{"aten.lgamma"}, unary("lgamma")},
    {{"aten.digamma"}, unary("digamma")},
    {{"aten.polygamma"}, polygamma},
    {{"aten.special_zeta"}, binary("zeta")},
    {{"aten.igamma"}, binary("igamma")},
    {{"aten.igammac"}, binary("igammac")},
    {{"aten.erfinv"}, unary("erfinv")},
    {{"aten.special_ndtri"}, unary("ndtri")},
    {{"aten.special_erfcx"}, unary("erfcx")},
    {{"aten.i0", "aten.special_modified_bessel_i0"}, unary("i0")},
    {{"aten.special_i1", "aten.special_modified_bessel_i1"}, unary("i1")},
    {{"aten.special_i0e"}, unary("i0e")},
    {{"aten.special_i1e"}, unary("i1e")},
    {{"aten.special_modified_bessel_k0"}, unary("k0")},
    {{"aten.special_modified_bessel_k1"}, unary("k1")},
    {{"aten.special_scaled_modified_bessel_k0"}, unary("k0e")},
    {{"aten.special_scaled_modified_bessel_k1"}, unary("k1e")},
    {{"aten.special_bessel_j0"}, single_precision("j0")},
    {{"aten.special_bessel_j1"}, single_precision("j1")},
    {{"aten.special_bessel_y0"}, single_precision("y0")},
    {{"aten.special_bessel_y1"}, single_precision("y1")},
    {{"aten.special_airy_ai"}, single_precision("airy_ai")},
    {{"aten.special_spherical_bessel_j0"}, spherical_bessel_j0},
    {{"aten.special_chebyshev_polynomial_t"}, binary("chebyshev_t")},
    {{"aten.special_chebyshev_polynomial_u"}, binary("chebyshev_u")},
    {{"aten.special_chebyshev_polynomial_v"}, binary("chebyshev_v")},
    {{"aten.special_chebyshev_polynomial_w"}, binary("chebyshev_w")},
    {{"aten.special_shifted_chebyshev_polynomial_t"}, shifted("chebyshev_t")},
    {{"aten.special_shifted_chebyshev_polynomial_u"}, shifted("chebyshev_u")},
    {{"aten.special_shifted_chebyshev_polynomial_v"}, shifted("chebyshev_v")},
    {{"aten.special_shifted_chebyshev_polynomial_w"}, shifted("chebyshev_w")},
    {{"aten.special_hermite_polynomial_h"}, binary("hermite_h")},
    {{"aten.special_hermite_polynomial_he"}, binary("hermite_he")},
    {{"aten.special_laguerre_polynomial_l"}, binary("laguerre")},
    {{"aten.special_legendre_polynomial_p"}, binary("legendre")},
    {{"aten.nextafter"}, nextafter},
    {{"aten.frexp.Tensor"}, frexp},
    {{"aten.gcd", "aten.lcm"}, gcd_or_lcm},
};

}  // namespace
}  // namespace ortbridge
