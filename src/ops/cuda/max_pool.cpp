#include "ops/cuda/max_pool.h"

#include "ops/image/windows.h"

namespace ortbridge {

Values max_pool_on_gpu(Builder& b, const Call& call) {
  constexpr int64_t kMostTaps = 25;
  const bool is_gradient = call.is("aten.max_pool2d_with_indices_backward");
  const auto& [dtype, shape] = call.result();
  if (!b.target().has_cuda_kernels() || !is_half(dtype) || shape.size() != 4 ||
      !(is_gradient || call.is("aten.max_pool2d_with_indices"))) {
    return {};
  }
  const Integers kernel = per_axis(call, "kernel_size", 2);
  if (kernel[0] * kernel[1] > kMostTaps) return {};
  Attributes attributes = Sliding::of(call, 2).attributes();
  attributes.insert(
      {{"kernel_shape", kernel}, {"numbers", last_sizes(shape, 2)}, {"needs_order", 1}});
  const Type type = channels_last_type(dtype, shape[0], last_sizes(shape, 2), shape[1]);
  const auto image = [&](const char* name) { return channels_last(b, call.tensor(name)); };
  Values results =
      is_gradient
          ? b.fused("MaxPool2dGrad", {image("grad_output"), image("indices")}, {type}, attributes)
          : b.fused("MaxPool2d", {image("self")}, {type, {DType::int64, type.shape}}, attributes);
  for (Value& result : results) result = channels_first(b, result);
  return results;
}

}  // namespace ortbridge
