// A few numbers that act as one, so that scalar code transforms that many rows at once. It has what
// Eigen's FFT asks of a number.
#pragma once

#include <cmath>
#include <complex>

namespace ortbridge::kernels {

template <class T>
struct Lanes {
  // The width that every processor has.
  static constexpr int kCount = 16 / sizeof(T);
  using Vector [[gnu::vector_size(16)]] = T;

  Lanes() = default;
  // NOLINTNEXTLINE(google-explicit-constructor)
  Lanes(double number) : all(Vector{} + static_cast<T>(number)) {}
  static Lanes of(Vector vector) {
    Lanes lanes;
    lanes.all = vector;
    return lanes;
  }

  friend Lanes operator+(Lanes a, Lanes b) { return of(a.all + b.all); }
  friend Lanes operator-(Lanes a, Lanes b) { return of(a.all - b.all); }
  friend Lanes operator*(Lanes a, Lanes b) { return of(a.all * b.all); }
  friend Lanes operator/(Lanes a, Lanes b) { return of(a.all / b.all); }
  Lanes operator-() const { return of(-all); }
  Lanes& operator+=(Lanes other) { return *this = *this + other; }
  Lanes& operator-=(Lanes other) { return *this = *this - other; }
  Lanes& operator*=(Lanes other) { return *this = *this * other; }

  // These make the twiddle factors, which are the same in all lanes.
  friend Lanes cos(Lanes x) { return std::cos(x.first()); }
  friend Lanes sin(Lanes x) { return std::sin(x.first()); }
  friend Lanes atan(Lanes x) { return std::atan(x.first()); }
  friend Lanes acos(Lanes x) { return std::acos(x.first()); }
  friend std::complex<Lanes> exp(const std::complex<Lanes>& z) {
    const std::complex<double> power = std::exp(std::complex(z.real().first(), z.imag().first()));
    return {power.real(), power.imag()};
  }
  double first() const { return all[0]; }

  Vector all;
};

}  // namespace ortbridge::kernels
