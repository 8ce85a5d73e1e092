// Parts a convolution's output pixels by the taps that reach them.
#include <algorithm>

#include "kernels/image/convolution/problem.h"

namespace ortbridge::kernels {
namespace {

// The taps of one axis that reach the outputs at `remainder` modulo the stride.
std::vector<std::pair<int64_t, int64_t>> axis_taps(const Convolution& c, int axis,
                                                   int64_t remainder) {
  std::vector<std::pair<int64_t, int64_t>> taps;
  for (int64_t k = 0; k < c.kernel[axis]; ++k) {
    const int64_t offset = k * c.window.dilation[axis] - c.window.pad_before[axis];
    if (!c.transposed) {
      taps.emplace_back(k, offset);
    } else if ((remainder - offset) % c.window.stride[axis] == 0) {
      taps.emplace_back(k, (remainder - offset) / c.window.stride[axis]);
    }
  }
  // The input is read in the order of memory.
  if (c.transposed) std::reverse(taps.begin(), taps.end());
  return taps;
}

Phase phase_at(const Convolution& c, const Axes& origin) {
  Phase phase{.origin = origin};
  (c.transposed ? phase.step : phase.input_step) = c.window.stride;
  for (int a = 0; a < 3; ++a)
    phase.count[a] = ceil_div(c.output.size[a] - origin[a], phase.step[a]);
  const auto rows = axis_taps(c, 1, origin[1]);
  const auto columns = axis_taps(c, 2, origin[2]);
  for (const auto& [i, z] : axis_taps(c, 0, origin[0])) {
    for (const auto& [j, y] : rows) {
      for (const auto& [k, x] : columns)
        phase.taps.push_back({{z, y, x}, (i * c.kernel[1] + j) * c.kernel[2] + k});
    }
  }
  return phase;
}

}  // namespace

std::vector<Phase> Convolution::phases() const {
  Axes origins{1, 1, 1};
  for (int a = 0; transposed && a < 3; ++a) origins[a] = std::min(window.stride[a], output.size[a]);
  std::vector<Phase> result;
  for (Cursor origin(origins, 0); origin.sample == 0; origin.advance())
    result.push_back(phase_at(*this, origin.at));
  return result;
}

}  // namespace ortbridge::kernels
