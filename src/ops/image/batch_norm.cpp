// Batch normalization. Only the sums have kernels of their own: the rest is elementwise, and so is
// fused with the residual and the activation around it.
#include "ops/definition.h"
#include "ops/image/windows.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

Value channel_sum(Builder& b, Value x) { return sum(b, x, all_but_channels(x.rank()), false); }

// How many elements each channel has.
Size population(Value x) { return x.size(0) * product(image_sizes(x)); }

// An optional vector in the dtype of `x`, or null.
Value parameter(Builder& b, const Call& call, std::string_view name, Value x) {
  if (!call.has(name) || call.tensor(name).numel() == 0) return {};
  const Value given = call.tensor(name);
  unsupported_if(widened(given.dtype()) != x.dtype(), "parameters of another dtype");
  unsupported_if(given.numel() != x.size(1), "parameters that lack a value for each channel");
  return b.flatten(b.widen(given));
}

Value inverse_deviation(Builder& b, Value variance, const Call& call) {
  return 1 / b.sqrt(variance + call.real("eps"));
}

Values batch_norm(Builder& b, const Call& call) {
  const Value x = b.widen(call.tensor("input"));
  unsupported_if(!is_float(x.dtype()), "integers");
  const auto spread = [&](Value values) { return per_channel(b, values, x.rank()); };
  const bool updates = call.is("aten._batch_norm_with_update_functional") ||
                       call.is("aten._native_batch_norm_legit_functional");
  const bool training = call.has("training") ? call.flag("training") : updates;
  const Value weight = parameter(b, call, "weight", x);
  const Value bias = parameter(b, call, "bias", x);
  Value running_mean = parameter(b, call, "running_mean", x);
  Value running_variance = parameter(b, call, "running_var", x);
  unsupported_if(training && running_mean && !updates, "statistics that are updated in place");
  unsupported_if(!training && !(running_mean && running_variance), "inference with no statistics");

  const Type vector{x.dtype(), {x.size(1)}};
  const Values moments = training ? b.fused("ChannelMoments", {x}, {vector, vector})
                                  : Values{running_mean, running_variance};
  const Value mean = moments[0];
  const Value inverse = inverse_deviation(b, moments[1], call);
  const Value scale = weight ? inverse * weight : inverse;
  Value y;
  if (training) {
    y = (x - spread(mean)) * spread(scale);
    if (bias) y = y + spread(bias);
  } else {
    // In this form it folds into a convolution.
    y = x * spread(scale) + spread(bias ? bias - mean * scale : -mean * scale);
  }

  Values results{y, mean, inverse};
  results.resize(call.result_count());
  for (size_t i = 1; i < results.size(); ++i) {
    if (product(call.result(i).shape) == 0) results[i] = b.zeros(call.result(i));
  }
  if (updates && training) {
    const double momentum = call.real("momentum");
    const Value unbiased = moments[1] * population(x) / (population(x) - 1);
    running_mean = mean * momentum + running_mean * (1 - momentum);
    running_variance = unbiased * momentum + running_variance * (1 - momentum);
  }
  if (updates) {
    results[results.size() - 2] = running_mean;
    results.back() = running_variance;
  }
  return results;
}

Values batch_norm_backward(Builder& b, const Call& call) {
  const Value x = b.widen(call.tensor("input"));
  const Value dy = b.cast(call.tensor("grad_out"), x.dtype());
  const auto spread = [&](Value values) { return per_channel(b, values, x.rank()); };
  const bool training = call.flag(call.has("train") ? "train" : "update");
  const Value mean = parameter(b, call, training ? "save_mean" : "running_mean", x);
  const char* saved = call.has("save_invstd") ? "save_invstd" : "save_var";
  const Value second = parameter(b, call, training ? saved : "running_var", x);
  unsupported_if(!mean || !second, "a gradient with no statistics");
  const Value inverse = training ? second : inverse_deviation(b, second, call);
  const Value weight = parameter(b, call, "weight", x);

  const Values sums = b.fused("ChannelSums", {dy, x, mean}, {mean.type(), mean.type()});
  Value centered = dy;
  if (training) {
    const Value slope = sums[1] * inverse * inverse / population(x);
    centered = dy - spread(sums[0] / population(x)) - (x - spread(mean)) * spread(slope);
  }
  Values gradients{centered * spread(weight ? inverse * weight : inverse), sums[1] * inverse,
                   sums[0]};
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (!call.has_result(i)) gradients[i] = {};
  }
  return gradients;
}

Values moments_in_onnx(Builder& b, const Node& node) {
  const Value x = node.input(0);
  const Value mean = channel_sum(b, x) / population(x);
  const Value deviation = x - per_channel(b, mean, x.rank());
  return {mean, channel_sum(b, deviation * deviation) / population(x)};
}

Values sums_in_onnx(Builder& b, const Node& node) {
  const Value dy = node.input(0);
  const Value deviation = node.input(1) - per_channel(b, node.input(2), dy.rank());
  return {channel_sum(b, dy), channel_sum(b, dy * deviation)};
}

const Lowering kBatchNorm({"aten.native_batch_norm", "aten._native_batch_norm_legit",
                           "aten._native_batch_norm_legit_functional",
                           "aten._native_batch_norm_legit_no_training",
                           "aten._batch_norm_no_update", "aten._batch_norm_with_update_functional"},
                          batch_norm);
const Lowering kBatchNormBackward({"aten.native_batch_norm_backward", "aten.batch_norm_backward"},
                                  batch_norm_backward);
const Define kChannelMoments("ChannelMoments",
                             {.standard = moments_in_onnx, .has_kernel = gives_float32});
const Define kChannelSums("ChannelSums", {.standard = sums_in_onnx, .has_kernel = gives_float32});

}  // namespace
}  // namespace ortbridge
