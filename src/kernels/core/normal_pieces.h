// Tails of the normal distribution as piecewise polynomials, for math-inl.h.
#pragma once

namespace ortbridge::kernels {

// Piece n is a polynomial in t * kPerUnit - n, for the t >= 0 that bring this within 1/2 of 0.
// The last piece is 0.
struct Pieces {
  static constexpr int kCount = 16;
  static constexpr int kDegree = 5;
  static constexpr float kPerUnit = 2.5f;

  alignas(64) float coefficients[kDegree + 1][kCount];
};

// The normal distribution function at -t, and GELU's derivative at -t.
extern const Pieces kNormalTail;
extern const Pieces kGeluSlopeTail;

}  // namespace ortbridge::kernels
