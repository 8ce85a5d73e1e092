// Keys' cubic convolution kernel, with the parameter `a`, at a distance that is not negative.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

// What PyTorch uses, but for antialiasing.
inline constexpr double kCubicParameter = -0.75;

inline Value cubic_weight(Builder& b, Value t, double a) {
  return b.where(b.lt(t, 1), ((a + 2) * t - (a + 3)) * t * t + 1,
                 ((a * t - 5 * a) * t + 8 * a) * t - 4 * a);
}

inline Value cubic_slope(Builder& b, Value t, double a) {
  return b.where(b.lt(t, 1), (3 * (a + 2) * t - 2 * (a + 3)) * t, (3 * a * t - 10 * a) * t + 8 * a);
}

}  // namespace ortbridge
