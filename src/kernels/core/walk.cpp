#include "kernels/core/walk.h"

namespace ortbridge::kernels {

Walk::Walk(const Dims& shape, std::initializer_list<Dims> strides) : count_(shape.product()) {
  for (int d = 0; d < shape.size() && count_ > 0; ++d) {
    if (shape[d] == 1) continue;
    Offsets steps{};
    bool merges = !shape_.empty();
    for (size_t k = 0; k < strides.size(); ++k) {
      steps[k] = strides.begin()[k][d];
      merges = merges && strides_[shape_.size() - 1][k] == steps[k] * shape[d];
    }
    if (merges) {
      shape_[-1] *= shape[d];
    } else {
      shape_.push_back(shape[d]);
    }
    strides_[shape_.size() - 1] = steps;
  }
  if (shape_.empty()) shape_.push_back(1);
}

}  // namespace ortbridge::kernels
