// Special(x[, y]) applies the function that its attribute names to float32 or float64 elements, in
// float64, or else to int64 ones. y has the shape of x.
#include <cmath>
#include <numbers>
#include <numeric>
#include <string_view>

#include "kernels/core/choice.h"
#include "kernels/elementwise/special/functions.h"

namespace ortbridge::kernels::special {
namespace {

struct Function {
  std::string_view name;
  double (*unary)(double);
  double (*binary)(double, double);
  int64_t (*of_integers)(int64_t, int64_t) = nullptr;
};

constexpr Function of_one(std::string_view name, double (*f)(double)) { return {name, f, nullptr}; }
constexpr Function of_two(std::string_view name, double (*f)(double, double)) {
  return {name, nullptr, f};
}

// The neighbour of x towards y, among floats with so many `bits` after the point.
double next_narrow(double x, double y, int bits, int least_exponent) {
  if (x == y || std::isnan(x) || std::isnan(y)) return x == y ? y : NAN;
  const double from = std::isinf(x) ? std::copysign(std::ldexp(1.0, 2 - least_exponent), x) : x;
  const int exponent = std::max(std::ilogb(std::nextafter(from, y)), least_exponent);
  const double next = from + std::ldexp(y > x ? 1.0 : -1.0, exponent - bits);
  return next == 0 ? std::copysign(0.0, x) : next;
}

double mantissa(double x) {
  int exponent = 0;
  return std::frexp(x, &exponent);
}

// Near a pole, eager's value is decided by how it rounds pi * x.
double trigamma_float32(double x) {
  if (!(x < 0)) return polygamma(x, 1);
  constexpr float kPi = std::numbers::pi_v<float>;
  return std::pow(kPi / std::sin(static_cast<double>(kPi * static_cast<float>(x))), 2) -
         polygamma(1 - x, 1);
}

int64_t common_divisor(int64_t x, int64_t y) {
  const auto size = [](int64_t n) { return n < 0 ? -static_cast<uint64_t>(n) : n; };
  return static_cast<int64_t>(std::gcd(size(x), size(y)));
}

constexpr Function kFunctions[] = {
    of_one("lgamma", log_gamma),
    of_one("digamma", digamma),
    of_two("polygamma", polygamma),
    of_one("trigamma_float32", trigamma_float32),
    of_two("zeta", zeta),
    of_two("igamma", lower_gamma),
    of_two("igammac", upper_gamma),
    of_one("erfinv", erfinv),
    of_one("ndtri", ndtri),
    of_one("erfcx", erfcx),
    of_one("i0", [](double x) { return scaled_bessel_i(0, x) * std::exp(std::abs(x)); }),
    of_one("i1", [](double x) { return scaled_bessel_i(1, x) * std::exp(std::abs(x)); }),
    of_one("i0e", [](double x) { return scaled_bessel_i(0, x); }),
    of_one("i1e", [](double x) { return scaled_bessel_i(1, x); }),
    of_one("k0", [](double x) { return scaled_bessel_k(0, x) * std::exp(-x); }),
    of_one("k1", [](double x) { return scaled_bessel_k(1, x) * std::exp(-x); }),
    of_one("k0e", [](double x) { return scaled_bessel_k(0, x); }),
    of_one("k1e", [](double x) { return scaled_bessel_k(1, x); }),
    of_one("j0", [](double x) { return std::isinf(x) ? kNan : j0(x); }),
    of_one("j1", [](double x) { return std::isinf(x) ? kNan : j1(x); }),
    of_one("y0", [](double x) { return std::isinf(x) ? kNan : y0(x); }),
    of_one("y1", [](double x) { return std::isinf(x) ? kNan : y1(x); }),
    of_one("airy_ai", airy_ai),
    of_one("mantissa", mantissa),
    of_one("exponent", [](double x) { return std::isfinite(x) && x != 0 ? std::logb(x) + 1 : 0; }),
    of_two("nextafter", [](double x, double y) { return std::nextafter(x, y); }),
    of_two("nextafter_float32",
           [](double x, double y) -> double {
             return std::nextafter(static_cast<float>(x), static_cast<float>(y));
           }),
    of_two("nextafter_float16", [](double x, double y) { return next_narrow(x, y, 10, -14); }),
    of_two("nextafter_bfloat16", [](double x, double y) { return next_narrow(x, y, 7, -126); }),
    of_two("chebyshev_t", [](double x, double n) { return chebyshev(x, n, x); }),
    of_two("chebyshev_u", [](double x, double n) { return chebyshev(x, n, 2 * x); }),
    of_two("chebyshev_v", [](double x, double n) { return chebyshev(x, n, 2 * x - 1); }),
    of_two("chebyshev_w", [](double x, double n) { return chebyshev(x, n, 2 * x + 1); }),
    of_two("hermite_h", [](double x, double n) { return hermite(x, n, 2); }),
    of_two("hermite_he", [](double x, double n) { return hermite(x, n, 1); }),
    of_two("laguerre", laguerre),
    of_two("legendre", legendre),
    {"gcd", nullptr, nullptr, common_divisor},
};

class Special : public Kernel {
 public:
  explicit Special(const AttributeReader& attributes) {
    std::array<std::string_view, std::size(kFunctions)> names;
    std::ranges::transform(kFunctions, names.begin(), &Function::name);
    function_ = &kFunctions[choice<size_t>(attributes, "function", names)];
  }

  void run(Context& context) const override {
    const DType dtype = context.input(0).dtype;
    require(function_->of_integers ? dtype == DType::int64
                                   : dtype == DType::float32 || dtype == DType::float64,
            function_->name, " has no kernel for ", dtype);
    const Tensor x = context.dense(context.input(0));
    const Tensor y = function_->unary ? x : context.dense(context.input(1, dtype));
    require(y.shape == x.shape, "y must have the shape ", x.shape, ", not ", y.shape);
    const Tensor out = context.output(0, dtype, x.shape);
    context.parallel_ranges(x.numel(), kCost, [&](int64_t begin, int64_t end, int) {
      if (dtype == DType::int64) {
        std::transform(x.as<int64_t>() + begin, x.as<int64_t>() + end, y.as<int64_t>() + begin,
                       out.as<int64_t>() + begin, function_->of_integers);
      } else if (dtype == DType::float32) {
        apply(x.as<float>(), y.as<float>(), out.as<float>(), begin, end);
      } else {
        apply(x.as<double>(), y.as<double>(), out.as<double>(), begin, end);
      }
    });
  }

 private:
  static constexpr int64_t kCost = 64;

  template <class T>
  void apply(const T* x, const T* y, T* out, int64_t begin, int64_t end) const {
    for (int64_t i = begin; i < end; ++i) {
      out[i] = function_->binary ? function_->binary(x[i], y[i]) : function_->unary(x[i]);
    }
  }

  const Function* function_ = nullptr;
};

const Register<Special> kSpecial("Special");

}  // namespace
}  // namespace ortbridge::kernels::special
