#include "kernels/core/operator.h"

#include "kernels/core/strided_copy.h"

namespace ortbridge::kernels {

std::vector<Operator>& operators() {
  static std::vector<Operator> all;
  return all;
}

const Tensor& Context::input(int i) const {
  require(has_input(i), "input ", i, " is missing");
  return *inputs_[i];
}

const Tensor& Context::input(int i, DType dtype, int rank) const {
  const Tensor& tensor = input(i);
  require(tensor.dtype == dtype, "input ", i, " must be ", dtype, ", not ", tensor.dtype);
  require(rank < 0 || tensor.rank() == rank, "input ", i, " must have ", rank,
          " dimensions, but its shape is ", tensor.shape);
  return tensor;
}

Tensor Context::dense(const Tensor& tensor) {
  Tensor result{tensor.data, tensor.dtype, tensor.shape, dense_strides(tensor.shape)};
  if (tensor.is_dense()) return result;
  const auto width = static_cast<int64_t>(size_of(tensor.dtype));
  result.data = scratch_bytes(Dims{tensor.numel(), width}.product());
  copy(*this, tensor, result);
  return result;
}

void Context::parallel_ranges(int64_t count, int64_t cost,
                              const std::function<void(int64_t, int64_t, int)>& body) {
  // Below this many elements, handing work to another thread takes longer than doing it.
  constexpr int64_t kGrain = 16384;
  // Several ranges a worker let a thread that starts late take less.
  constexpr int64_t kRangesPerWorker = 8;
  if (count <= 0) return;
  const int64_t least = std::max<int64_t>(1, kGrain / std::max<int64_t>(cost, 1));
  const int64_t wanted = workers() == 1 ? 1 : workers() * kRangesPerWorker;
  const int64_t ranges = std::clamp<int64_t>(count / least, 1, wanted);
  const int64_t step = (count + ranges - 1) / ranges;
  parallel_for((count + step - 1) / step, [&](int64_t range, int worker) {
    body(range * step, std::min(count, (range + 1) * step), worker);
  });
}

}  // namespace ortbridge::kernels
