#include "kernels/core/normal_pieces.h"

#include <cmath>
#include <numbers>

namespace ortbridge::kernels {
namespace {

// Interpolates at the middle of each piece, so that the value at 0 is exact, and near the nodes of
// Chebyshev elsewhere.
Pieces fit(double (*function)(double)) {
  constexpr int kDegree = Pieces::kDegree;
  constexpr double kNodes[kDegree + 1] = {0, -0.48, -0.3, 0.18, 0.37, 0.49};
  Pieces pieces{};
  for (int n = 0; n + 1 < Pieces::kCount; ++n) {
    double terms[kDegree + 1];
    for (int i = 0; i <= kDegree; ++i) terms[i] = function((n + kNodes[i]) / Pieces::kPerUnit);
    // Newton's divided differences, which are then multiplied out.
    for (int k = 1; k <= kDegree; ++k) {
      for (int i = kDegree; i >= k; --i) {
        terms[i] = (terms[i] - terms[i - 1]) / (kNodes[i] - kNodes[i - k]);
      }
    }
    for (int k = kDegree - 1; k >= 0; --k) {
      for (int i = k; i < kDegree; ++i) terms[i] -= kNodes[k] * terms[i + 1];
    }
    for (int k = 0; k <= kDegree; ++k) pieces.coefficients[k][n] = static_cast<float>(terms[k]);
  }
  return pieces;
}

double tail(double t) { return std::erfc(t / std::numbers::sqrt2) / 2; }

double slope_tail(double t) {
  return tail(t) - t * std::exp(-t * t / 2) / std::sqrt(2 * std::numbers::pi);
}

}  // namespace

const Pieces kNormalTail = fit(tail);
const Pieces kGeluSlopeTail = fit(slope_tail);

}  // namespace ortbridge::kernels
