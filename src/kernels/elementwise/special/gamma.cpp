#include <cmath>
#include <numbers>

#include "kernels/elementwise/special/functions.h"

namespace ortbridge::kernels::special {
namespace {

using std::numbers::pi;

// B2, B4, ...
constexpr double kBernoulli[] = {1.0 / 6,  -1.0 / 30,     1.0 / 42, -1.0 / 30,
                                 5.0 / 66, -691.0 / 2730, 7.0 / 6,  -3617.0 / 510};
// From here on, series in the Bernoulli numbers above are exact to the last bit.
constexpr double kAsymptotic = 10;

// The first term of Temme's uniform expansion. The series below would take sqrt(a) steps.
double tail_for_large_shape(double a, double x, double side) {
  const double excess = (x - a) / a;
  const double eta = std::copysign(std::sqrt(2 * (excess - std::log1p(excess))), excess);
  const double term = std::abs(excess) < 1e-4 ? -1.0 / 3 + eta / 12 : 1 / excess - 1 / eta;
  return std::erfc(side * eta * std::sqrt(a / 2)) / 2 +
         side * term * std::exp(-a * eta * eta / 2) / std::sqrt(2 * pi * a);
}

// Legendre's continued fraction, by Lentz's method.
double upper_fraction(double a, double x) {
  double b = x + 1 - a, c = kInfinity, d = 1 / b, value = d;
  for (int i = 1; i < 10000; ++i) {
    const double numerator = i * (a - i);
    b += 2;
    d = 1 / (b + numerator * d);
    c = b + numerator / c;
    value *= c * d;
    if (std::abs(c * d - 1) <= kEpsilon) break;
  }
  return value;
}

double incomplete_gamma(double a, double x, bool upper) {
  auto from_lower = [&](double lower) { return upper ? 1 - lower : lower; };
  if (a < 0 || x < 0) return kNan;
  if (a == 0) return x > 0 ? from_lower(1) : kNan;
  if (x == 0) return from_lower(0);
  if (std::isinf(a)) return std::isinf(x) ? kNan : from_lower(0);
  if (std::isinf(x)) return from_lower(1);
  if (std::isnan(a + x)) return kNan;
  if (a > 1e5) return tail_for_large_shape(a, x, upper ? 1 : -1);
  const double front = std::exp(a * std::log(x) - x - log_gamma(a));
  if (x > a + 1) {
    const double tail = front * upper_fraction(a, x);
    return upper ? tail : 1 - tail;
  }
  double term = 1 / a, sum = term;
  for (int i = 1; term > kEpsilon * sum; ++i) {
    term *= x / (a + i);
    sum += term;
  }
  return from_lower(front * sum);
}

}  // namespace

double log_gamma(double x) {
  // std::lgamma writes its sign to a global.
  int sign = 0;
  return lgamma_r(x, &sign);
}

double digamma(double x) {
  if (x == 0) return std::copysign(kInfinity, -x);
  if (x < 0) {
    const double fraction = x - std::trunc(x);
    return fraction == 0 ? kNan : digamma(1 - x) - pi / std::tan(pi * fraction);
  }
  double sum = 0;
  while (x < kAsymptotic) sum -= 1 / x++;
  const double step = 1 / (x * x);
  double power = 1;
  int k = 0;
  for (double bernoulli : kBernoulli) {
    power *= step;
    k += 2;
    sum -= bernoulli / k * power;
  }
  return sum + std::log(x) - 0.5 / x;
}

double polygamma(double x, double order) {
  if (order == 0) return digamma(x);
  if (order == 1 && x == kInfinity) return 0;
  if (order == 1 && x < 0) return std::pow(pi / std::sin(pi * x), 2) - zeta(2, 1 - x);
  return (std::fmod(order, 2) == 0 ? -1 : 1) * std::tgamma(order + 1) * zeta(order + 1, x);
}

double zeta(double s, double q) {
  if (s == 1) return kInfinity;
  if (s < 1) return kNan;
  if (q <= 0 && q == std::floor(q)) return kInfinity;
  if (std::isnan(s + q) || std::isinf(q) || (q < 0 && s != std::floor(s))) return kNan;
  if (std::isinf(s) && q > 1) return kNan;
  // The terms below zero are those of another sum, with the sign of an odd power.
  if (q < 0) {
    const double rest = q - std::floor(q);
    return std::pow(-1, s) * (zeta(s, 1 - rest) - zeta(s, 1 - q)) + zeta(s, rest);
  }
  double sum = 0;
  while (q < kAsymptotic + s) {
    const double term = std::pow(q++, -s);
    sum += term;
    if (term <= kEpsilon * sum) return sum;
  }
  // Euler and Maclaurin's formula gives the rest.
  double term = std::pow(q, -s);
  sum += term * (q / (s - 1) + 0.5);
  term *= s / (2 * q);
  int k = 0;
  for (double bernoulli : kBernoulli) {
    sum += bernoulli * term;
    k += 2;
    term *= (s + k - 1) * (s + k) / ((k + 1) * (k + 2) * q * q);
  }
  return sum;
}

double lower_gamma(double a, double x) { return incomplete_gamma(a, x, false); }
double upper_gamma(double a, double x) { return incomplete_gamma(a, x, true); }

}  // namespace ortbridge::kernels::special
