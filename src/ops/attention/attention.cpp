// The operators of ops/attention.py and ops/key_value_cache.py.
#include "ops/attention/attention.h"

#include "ops/definition.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// The kernels write [B, L, H, width].
Type by_position(Value x, const Size& width) {
  return {x.dtype(), {x.size(0), x.size(2), x.size(1), width}};
}

Values listed(const AttentionOperands& x) { return {x.query, x.key, x.value, x.mask, x.seed}; }

AttentionOperands operands_of(Builder& b, const Call& call, const char* mask_name = "mask") {
  const Value query = b.widen(call.tensor("query"));
  Value mask = call.tensor(mask_name);
  if (mask && mask.dtype() != DType::boolean) mask = b.cast(mask, query.dtype());
  return {query, b.widen(call.tensor("key")), b.widen(call.tensor("value")), mask,
          call.has("seed") ? call.tensor("seed") : Value()};
}

Attributes attributes_of(const Call& call) {
  Attributes attributes;
  if (call.has("scale")) attributes["scale"] = call.real("scale");
  if (call.flag("causal")) attributes["causal"] = int64_t{1};
  if (call.real("dropout") > 0) attributes["dropout"] = call.real("dropout");
  return attributes;
}

Values with_statistics(Builder& b, const AttentionOperands& x, const Attributes& attributes) {
  const Type statistics{x.query.dtype(), {x.query.size(0), x.query.size(1), x.query.size(2), 2}};
  const Values outputs = b.fused("Attention", listed(x),
                                 {by_position(x.query, x.value.size(3)), statistics}, attributes);
  return {b.swap_axes(outputs[0], 1, 2), outputs[1]};
}

// Undoes the broadcasting of a mask.
Value summed_to(Builder& b, Value gradient, const Shape& shape) {
  Integers axes;
  for (int d = 1; d <= gradient.rank(); ++d) {
    if (d > shape.size() || shape[shape.size() - d] == 1) axes.push_back(-d);
  }
  return b.reshape(sum(b, gradient, axes), shape);
}

// `given` is the output's gradient, the output and the statistics.
Values gradients_of(Builder& b, const AttentionOperands& x, const Values& given,
                    const Attributes& attributes, bool of_mask) {
  Values inputs = listed(x);
  for (const Value one : given) inputs.push_back(b.widen(one));
  std::vector<Type> types;
  for (const Value one : {x.query, x.key, x.value}) types.push_back(by_position(one, one.size(3)));
  if (of_mask) {
    types.push_back(
        {x.query.dtype(), {x.query.size(0), x.query.size(1), x.query.size(2), x.key.size(2)}});
  }
  Values gradients = b.fused("AttentionGrad", inputs, types, attributes);
  for (int i = 0; i < 3; ++i) gradients[i] = b.swap_axes(gradients[i], 1, 2);
  if (gradients.size() > 3) gradients[3] = summed_to(b, gradients[3], x.mask.shape());
  return gradients;
}

Values forward(Builder& b, const Call& call) {
  return with_statistics(b, operands_of(b, call), attributes_of(call));
}

Values backward(Builder& b, const Call& call) {
  const Values given{call.tensor("gradient"), call.tensor("output"), call.tensor("statistics")};
  return gradients_of(b, operands_of(b, call), given, attributes_of(call),
                      call.flag("mask_gradient"));
}

// PyTorch's own fused operator appears where a tensor subclass keeps our override out.
Values flash(Builder& b, const Call& call) {
  unsupported_if(b.target().has_cuda_kernels(), "a GPU");
  unsupported_if(call.real("dropout_p") != 0, "dropout");
  const AttentionOperands x = operands_of(b, call, "attn_mask");
  Attributes attributes{{"causal", int64_t{call.flag("is_causal")}}};
  if (call.has("scale")) attributes["scale"] = call.real("scale");
  if (call.has("logsumexp")) {
    const Value peak = b.unsqueeze(call.tensor("logsumexp"), 3);
    const Value statistics = b.concat({peak, b.full(peak.shape(), 1, peak.dtype())}, 3);
    return gradients_of(b, x, {call.tensor("grad_out"), call.tensor("out"), statistics}, attributes,
                        false);
  }
  const Values outputs = with_statistics(b, x, attributes);
  const Value inverse = b.select(outputs[1], 3, 1);
  return {outputs[0], b.where(b.eq(inverse, 0), 0, b.select(outputs[1], 3, 0) - b.log(inverse))};
}

Values append(Builder& b, const Call& call) {
  unsupported_if(!b.target().has_cpu_kernels(), "a cache that is written in place");
  const Value store = call.tensor("store");
  return b.fused("Append", {store, b.sizes({call.size("length")}), b.widen(call.tensor("new"))},
                 {{store.dtype(), call.result().shape}}, {{"slot", call.integer("slot")}});
}

const Define kAppendKernel("Append", {.has_kernel = always});
const Define kCachedAttention("CachedAttention", {});
const Lowering kAppend({"ortbridge.append"}, append);
const Lowering kFlash({"aten._scaled_dot_product_flash_attention_for_cpu",
                       "aten._scaled_dot_product_flash_attention_for_cpu_backward"},
                      flash);
const Lowering kForward({"ortbridge.attention"}, forward);
const Lowering kBackward({"ortbridge.attention_backward"}, backward);

}  // namespace

Value attention(Builder& b, const AttentionOperands& operands, const Attributes& attributes) {
  const Type type = by_position(operands.query, operands.value.size(3));
  return b.swap_axes(b.fused("Attention", listed(operands), {type}, attributes)[0], 1, 2);
}

}  // namespace ortbridge
