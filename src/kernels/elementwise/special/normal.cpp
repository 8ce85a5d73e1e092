#include <cmath>
#include <numbers>

#include "kernels/elementwise/special/functions.h"

namespace ortbridge::kernels::special {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::pi;
using std::numbers::sqrt2;

// The x >= 0 with erf(x) = y and erfc(x) = complement. Whichever is smaller has more digits.
double invert_erf(double y, double complement) {
  if (complement == 0) return kInfinity;
  const bool tail = complement < 0.5;
  // Winitzki's approximation starts Halley's iteration, which triples the digits at each step.
  constexpr double kShape = 0.147;
  const double logarithm = tail ? std::log(complement * (1 + y)) : std::log1p(-y * y);
  const double middle = 2 / (pi * kShape) + logarithm / 2;
  double x = std::sqrt(std::sqrt(middle * middle - logarithm / kShape) - middle);
  for (int i = 0; i < 12; ++i) {
    const double miss = tail ? complement - std::erfc(x) : std::erf(x) - y;
    const double newton = miss / (2 * inv_sqrtpi * std::exp(-x * x));
    x -= newton / (1 + x * newton);
    if (std::abs(newton) < 1e-6) break;
  }
  return x;
}

}  // namespace

double erfinv(double y) {
  const double size = std::abs(y);
  return size <= 1 ? std::copysign(invert_erf(size, 1 - size), y) : kNan;
}

double ndtri(double p) {
  if (!(p >= 0 && p <= 1)) return kNan;
  const double complement = 2 * std::fmin(p, 1 - p);
  return std::copysign(sqrt2 * invert_erf(1 - complement, complement), p - 0.5);
}

double erfcx(double x) {
  if (!(x > 12)) return std::exp(x * x) * std::erfc(x);
  double term = 1, sum = 1;
  for (int k = 1; std::abs(term) > kEpsilon; ++k) {
    term *= (0.5 - k) / (x * x);
    sum += term;
  }
  return sum * inv_sqrtpi / x;
}

}  // namespace ortbridge::kernels::special
