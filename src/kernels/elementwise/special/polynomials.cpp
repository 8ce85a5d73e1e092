#include <cmath>
#include <cstdint>

#include "kernels/elementwise/special/functions.h"

namespace ortbridge::kernels::special {
namespace {

// Negative if there is no such polynomial, in which case the value is 0.
int64_t whole(double degree) {
  return std::abs(degree) < 0x1p63 ? static_cast<int64_t>(degree) : -1;
}

// next(k, current, previous) gives the polynomial of degree k + 1.
template <class Next>
double recur(int64_t degree, double first, Next next) {
  if (degree <= 0) return degree == 0 ? 1 : 0;
  double previous = 1, current = first;
  for (int64_t k = 1; k < degree && !std::isnan(current); ++k) {
    const double following = next(static_cast<double>(k), current, previous);
    previous = current;
    current = following;
  }
  return current;
}

// The second kind, for |x| <= 1.
double chebyshev_u(double x, int64_t degree) {
  const double sign = x < 0 && degree % 2 == 1 ? -1 : 1;
  const double angle = std::acos(std::abs(x));
  const auto count = static_cast<double>(degree + 1);
  return sign * (angle == 0 ? count : std::sin(count * angle) / std::sin(angle));
}

}  // namespace

double chebyshev(double x, double degree, double first) {
  const int64_t n = whole(degree);
  if (n > 16 && std::abs(x) <= 1) return first * chebyshev_u(x, n - 1) - chebyshev_u(x, n - 2);
  return recur(n, first, [&](double, double p, double q) { return 2 * x * p - q; });
}

double hermite(double x, double degree, double scale) {
  // Eager gives up here too.
  if (whole(degree) > 512) return kNan;
  return recur(whole(degree), scale * x,
               [&](double k, double p, double q) { return scale * (x * p - k * q); });
}

double laguerre(double x, double degree) {
  if (x == 0) return whole(degree) >= 0;
  return recur(whole(degree), 1 - x, [&](double k, double p, double q) {
    return ((2 * k + 1 - x) * p - k * q) / (k + 1);
  });
}

double legendre(double x, double degree) {
  if (std::abs(x) == 1 && whole(degree) >= 0) return whole(degree) % 2 == 0 ? 1 : x;
  return recur(whole(degree), x, [&](double k, double p, double q) {
    return ((2 * k + 1) * x * p - k * q) / (k + 1);
  });
}

}  // namespace ortbridge::kernels::special
