// A few numbers that act as one, so that scalar code transforms that many rows at once. It has what
// Eigen's FFT asks of a number.
#pragma once

#include <cmath>
#include <complex>

namespace ortbridge::kernels {

template <class T, int kBytes>
struct alignas(kBytes) Lanes {
  using Vector [[gnu::vector_size(kBytes)]] = T;

  Lanes() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  Lanes(double number) : all(static_cast<T>(number) - Vector{}) {}
  explicit Lanes(const Vector& vector) : all(vector) {}
  // With a trivial copy, functions that are built for different processors would pass it in
  // different places.
  Lanes(const Lanes& other) : all(other.all) {}  // NOLINT(modernize-use-equals-default)
  Lanes& operator=(const Lanes&) = default;

  friend Lanes operator+(const Lanes& a, const Lanes& b) { return Lanes(a.all + b.all); }
  friend Lanes operator-(const Lanes& a, const Lanes& b) { return Lanes(a.all - b.all); }
  friend Lanes operator*(const Lanes& a, const Lanes& b) { return Lanes(a.all * b.all); }
  friend Lanes operator/(const Lanes& a, const Lanes& b) { return Lanes(a.all / b.all); }
  Lanes operator-() const { return Lanes(-all); }
  Lanes& operator+=(const Lanes& other) { return *this = *this + other; }
  Lanes& operator-=(const Lanes& other) { return *this = *this - other; }
  Lanes& operator*=(const Lanes& other) { return *this = *this * other; }

  // These make the twiddle factors, which are the same in all lanes.
  friend Lanes cos(const Lanes& x) { return std::cos(x.first()); }
  friend Lanes sin(const Lanes& x) { return std::sin(x.first()); }
  friend Lanes atan(const Lanes& x) { return std::atan(x.first()); }
  friend Lanes acos(const Lanes& x) { return std::acos(x.first()); }
  friend std::complex<Lanes> exp(const std::complex<Lanes>& z) {
    const std::complex<double> power = std::exp(std::complex(z.real().first(), z.imag().first()));
    return {power.real(), power.imag()};
  }
  double first() const { return all[0]; }

  Vector all;
};

}  // namespace ortbridge::kernels
