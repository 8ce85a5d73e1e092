// Average pooling, plain and adaptive, and the gradients.
#include <numeric>

#include "ops/image/resample.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

// [places, 1]: how many taps of each window are true.
Value count_taps(Builder& b, Value chosen, DType dtype) {
  return sum(b, b.cast(chosen, dtype), {1}, true);
}

Value onnx_average_pool(Builder& b, const Call& call, const Sliding& sliding,
                        const Integers& kernel) {
  return b.onnx(
      "AveragePool", {call.tensor("self")}, call.result(),
      {{"kernel_shape", kernel},
       {"strides", sliding.strides},
       {"pads", sliding.pads},
       {"count_include_pad", call.has("count_include_pad") && call.flag("count_include_pad")}});
}

Values average_pool(Builder& b, const Call& call) {
  const int axes = axes_in_name(call);
  const DType dtype = widened(call.result().dtype);
  const Sliding sliding = Sliding::of(call, axes);
  const Integers kernel = per_axis(call, "kernel_size", axes);
  const bool overridden = call.has("divisor_override");
  unsupported_if(overridden && call.integer("divisor_override") == 0, "a divisor of zero");
  if (prefers_onnx_operator(b, call, axes) && !overridden && !call.flag("ceil_mode"))
    return {onnx_average_pool(b, call, sliding, kernel)};
  const std::optional<int> line = overridden ? std::nullopt : long_line(b, call, axes);
  if (line &&
      kernel[*line] == std::reduce(kernel.begin(), kernel.end(), int64_t{1}, std::multiplies())) {
    const Integers window{kernel[*line], sliding.strides[*line], sliding.pads[*line]};
    const char* rule = call.flag("count_include_pad") ? "mean_with_padding" : "mean";
    return {resample_line(b, call, axes, {{"rule", rule}, {"window", window}})};
  }

  // Integers are summed first and divided once, as in PyTorch.
  Value divisor = b.tensor(overridden ? call.integer("divisor_override") : 1, dtype);
  const Value y = resample(b, call, axes, [&](int a, const Size& size, const Size& places) -> Taps {
    const Value all = sliding.positions(b, a, places, kernel[a]);
    const Value positions = inside(b, all, size);
    if (overridden) return {positions};
    const Value counted =
        call.flag("count_include_pad") ? b.lt(all, size + sliding.pads[a]) : b.ge(positions, 0);
    const Value count = count_taps(b, counted, dtype);
    if (is_float(dtype)) return {positions, 1 / count};
    divisor = b.unsqueeze(divisor, -1) * b.flatten(count);
    return {positions};
  });
  return {y / divisor};
}

Values adaptive_average_pool(Builder& b, const Call& call) {
  const int axes = axes_in_name(call);
  const DType dtype = widened(call.result().dtype);
  unsupported_if(!is_float(dtype), "integers");
  if (prefers_onnx_operator(b, call, axes)) {
    Integers kernel;
    for (int d = 2; d < 2 + axes; ++d) {
      const Size& size = call.tensor("self").size(d);
      const Size& places = call.result().shape[d];
      if (size.is_constant() && mod(size, places) == 0)
        kernel.push_back(floor_div(size, places).value());
    }
    if (kernel.size() == axes)
      return {onnx_average_pool(b, call, {kernel, {}, Integers(2 * axes)}, kernel)};
  }
  if (long_line(b, call, axes)) return {resample_line(b, call, axes, {{"rule", "adaptive"}})};
  return {resample(b, call, axes, [&](int, const Size& size, const Size& places) -> Taps {
    const Value positions = adaptive_positions(b, size, places);
    return {positions, 1 / count_taps(b, b.ge(positions, 0), dtype)};
  })};
}

const Lowering kAveragePool({"aten.avg_pool2d", "aten.avg_pool2d_backward", "aten.avg_pool3d",
                             "aten.avg_pool3d_backward"},
                            average_pool);
const Lowering kAdaptiveAveragePool({"aten._adaptive_avg_pool2d", "aten._adaptive_avg_pool3d",
                                     "aten._adaptive_avg_pool2d_backward",
                                     "aten._adaptive_avg_pool3d_backward"},
                                    adaptive_average_pool);

}  // namespace
}  // namespace ortbridge
