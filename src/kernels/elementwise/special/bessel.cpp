#include <cmath>
#include <numbers>

#include "kernels/elementwise/special/functions.h"

namespace ortbridge::kernels::special {

using std::numbers::pi;

double scaled_bessel_i(int order, double x) {
  const double size = std::abs(x);
  double term = 1, sum = 1;
  if (size <= 20) {
    for (int k = 1; term > kEpsilon * sum; ++k) {
      term *= x * x / (4 * k * (k + order));
      sum += term;
    }
    sum *= (order == 1 ? size / 2 : 1) * std::exp(-size);
  } else {
    for (int k = 1; std::abs(term) > kEpsilon; ++k) {
      term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
      sum += term;
    }
    sum /= std::sqrt(2 * pi * size);
  }
  return order == 1 ? std::copysign(sum, x) : sum;
}

// The integral of exp(x - x cosh t) cosh(order t) over t > 0. The integrand is analytic and falls
// doubly exponentially, so the trapezoidal rule is exact after a few dozen points.
double scaled_bessel_k(double order, double x) {
  if (x == 0) return kInfinity;
  if (!(x > 0)) return kNan;
  if (std::isinf(x)) return 0;
  const double step = std::fmin(0.25, 0.5 / std::sqrt(x));
  double sum = 0.5, term = 1;
  for (int i = 1; term > kEpsilon * sum; ++i) {
    const double half = std::sinh(i * step / 2);
    term = std::exp(-2 * x * half * half) * std::cosh(order * i * step);
    sum += term;
  }
  return sum * step;
}

double airy_ai(double x) {
  if (!std::isfinite(x)) return kNan;
  const double phase = 2 * std::pow(std::abs(x), 1.5) / 3;
  if (x > 2) return std::sqrt(x / 3) / pi * std::exp(-phase) * scaled_bessel_k(1.0 / 3, phase);
  if (x < -7) {
    double term = 1, sum = 0;
    for (int k = 0; k < 20; ++k) {
      sum += term * std::cos(phase - pi / 4 - k * pi / 2);
      term *= (6 * k + 1) * (6 * k + 5) / (72 * (k + 1) * phase);
    }
    return sum / std::sqrt(pi * std::sqrt(-x));
  }
  // Maclaurin's series has two interleaved parts, which start at Ai(0) and at x Ai'(0).
  double first = 0.35502805388781724, second = -0.25881940379280680 * x, sum = 0;
  for (int k = 3; std::abs(first) + std::abs(second) > kEpsilon; k += 3) {
    sum += first + second;
    first *= x * x * x / (k * (k - 1));
    second *= x * x * x / (k * (k + 1));
  }
  return sum;
}

}  // namespace ortbridge::kernels::special
