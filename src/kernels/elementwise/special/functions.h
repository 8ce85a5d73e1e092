// The functions of torch.special that are no short formula, with PyTorch's values at the poles and
// outside their domains.
#pragma once

#include <limits>

namespace ortbridge::kernels::special {

inline constexpr double kEpsilon = std::numeric_limits<double>::epsilon();
inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// gamma.cpp
double log_gamma(double x);
double digamma(double x);
double polygamma(double x, double order);
double zeta(double s, double q);
double lower_gamma(double a, double x);
double upper_gamma(double a, double x);

// normal.cpp
double erfinv(double y);
double ndtri(double p);
double erfcx(double x);

// bessel.cpp
double scaled_bessel_i(int order, double x);     // exp(-|x|) I(x), for order 0 or 1
double scaled_bessel_k(double order, double x);  // exp(x) K(x)
double airy_ai(double x);

// polynomials.cpp. The degree is truncated to an integer.
// `first` is the polynomial of degree 1 at x, which tells the four kinds apart.
double chebyshev(double x, double degree, double first);
// `scale` is 2 for the physicists' polynomials and 1 for the probabilists'.
double hermite(double x, double degree, double scale);
double laguerre(double x, double degree);
double legendre(double x, double degree);

}  // namespace ortbridge::kernels::special
