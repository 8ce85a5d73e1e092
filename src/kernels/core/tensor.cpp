#include "kernels/core/tensor.h"

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

void Dims::throw_too_many() { fail("a tensor may have at most ", kMaxRank, " dimensions"); }

int64_t Dims::product() const {
  if (std::find(begin(), end(), 0) != end()) return 0;
  int64_t result = 1;
  for (int64_t value : *this) {
    require(!__builtin_mul_overflow(result, value, &result), "shape ", *this, " is too large");
  }
  return result;
}

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (int i = 0; i < dims.size(); ++i) text += (i > 0 ? ", " : "") + std::to_string(dims[i]);
  return text + "]";
}

Dims dense_strides(const Dims& shape) {
  Dims strides = shape;
  uint64_t stride = 1;  // Unsigned: it may wrap for an empty tensor, whose strides are never used.
  for (int i = shape.size() - 1; i >= 0; --i) {
    strides[i] = static_cast<int64_t>(stride);
    stride *= std::max<int64_t>(shape[i], 1);
  }
  return strides;
}

bool Tensor::is_dense() const {
  if (numel() == 0) return true;
  int64_t expected = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    if (shape[i] != 1 && strides[i] != expected) return false;
    expected *= shape[i];
  }
  return true;
}

bool Tensor::may_overlap(const Tensor& other) const {
  const auto end_of = [](const Tensor& tensor) {
    int64_t last = 0;
    for (int d = 0; d < tensor.rank(); ++d) last += (tensor.shape[d] - 1) * tensor.strides[d];
    return tensor.as<char>() + (last + 1) * size_of(tensor.dtype);
  };
  return numel() != 0 && other.numel() != 0 && as<char>() < end_of(other) &&
         other.as<char>() < end_of(*this);
}

Tensor Tensor::broadcast_to(const Dims& target) const {
  const int added = target.size() - rank();
  require(added >= 0, "shape ", shape, " does not broadcast to ", target);
  Tensor result{data, dtype, target, target};
  for (int i = 0; i < target.size(); ++i) {
    const int64_t size = i < added ? 1 : shape[i - added];
    require(size == 1 || size == target[i], "shape ", shape, " does not broadcast to ", target);
    result.strides[i] = size == 1 ? 0 : strides[i - added];
  }
  return result;
}

}  // namespace ortbridge::kernels
