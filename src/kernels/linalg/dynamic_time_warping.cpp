// DynamicTimeWarping(costs [M, N]) -> int32 [2, length]: the rows and columns of the cheapest path
// from the first cell to the last, with ONNX Runtime's rule that any tie steps to the left.
#include <algorithm>
#include <limits>
#include <utility>

#include "kernels/core/operator.h"

namespace ortbridge::kernels {
namespace {

// Where the path to a cell comes from. A diagonal step has both bits.
constexpr uint8_t kUp = 1;
constexpr uint8_t kLeft = 2;

template <class T>
void find_steps(Context& context, const Tensor& costs, uint8_t* steps) {
  constexpr T kInfinity = std::numeric_limits<T>::infinity();
  const int64_t columns = costs.shape[1];
  T* totals = context.scratch<T>(columns);
  std::fill_n(totals, columns, kInfinity);
  for (int64_t i = 0; i < costs.shape[0]; ++i) {
    const T* row = costs.as<T>() + i * costs.strides[0];
    T corner = i == 0 ? 0 : kInfinity;
    T before = kInfinity;
    for (int64_t j = 0; j < columns; ++j) {
      const T above = totals[j];
      const bool diagonal = corner < above && corner < before;
      const bool vertical = above < corner && above < before;
      *steps++ = (diagonal || vertical ? kUp : 0) | (vertical ? 0 : kLeft);
      if (diagonal) before = corner;
      if (vertical) before = above;
      totals[j] = before += row[j * costs.strides[1]];
      corner = above;
    }
  }
}

class DynamicTimeWarping final : public Kernel {
 public:
  explicit DynamicTimeWarping(const AttributeReader& /*attributes*/) {}

  void run(Context& context) const override {
    const Tensor& costs = context.input(0);
    require(costs.dtype == DType::float32 || costs.dtype == DType::float64,
            "the costs must be float32 or float64, not ", costs.dtype);
    require(costs.rank() == 2, "the costs must be a matrix, and their shape is ", costs.shape);
    const int64_t rows = costs.shape[0];
    const int64_t columns = costs.shape[1];
    require(std::max(rows, columns) <= std::numeric_limits<int32_t>::max(),
            "the path is int32, which cannot index the shape ", costs.shape);
    if (costs.numel() == 0) {
      context.output(0, DType::int32, {2, 0});
      return;
    }
    auto* steps = context.scratch<uint8_t>(costs.numel());
    (costs.dtype == DType::float32 ? find_steps<float> : find_steps<double>)(context, costs, steps);

    std::vector<std::pair<int32_t, int32_t>> backwards;
    for (int64_t i = rows - 1, j = columns - 1; i >= 0 && j >= 0;) {
      backwards.emplace_back(i, j);
      const uint8_t step = steps[i * columns + j];
      if ((step & kUp) != 0) --i;
      if ((step & kLeft) != 0) --j;
    }
    const auto length = static_cast<int64_t>(backwards.size());
    auto* path = context.output(0, DType::int32, {2, length}).as<int32_t>();
    for (int64_t k = 0; k < length; ++k) {
      path[k] = backwards[length - 1 - k].first;
      path[length + k] = backwards[length - 1 - k].second;
    }
  }
};

const Register<DynamicTimeWarping> kDynamicTimeWarping("DynamicTimeWarping");

}  // namespace
}  // namespace ortbridge::kernels
