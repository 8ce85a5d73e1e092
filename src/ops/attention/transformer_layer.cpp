// The operators that torch.nn's attention and encoder layer call in inference.
#include <cmath>

#include "ops/attention/attention.h"
#include "ops/linear/matmul.h"
#include "ops/norm/norm.h"
#include "ops/norm/softmax.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

class Layer {
 public:
  Layer(Builder& b, const Call& call) : b_(b), call_(call) {
    const Value x = call.tensor(call.name_at(0));
    unsupported_if(x.rank() != 3, "nested tensors");
    batches_ = x.size(0);
    length_ = x.size(1);
  }

  Value rows(const char* name) const {
    const Value x = b_.widen(call_.tensor(name));
    return b_.reshape(x, {batches_ * length_, x.size(2)});
  }
  Value batched(Value rows) const { return b_.reshape(rows, {batches_, length_, rows.size(1)}); }

  Value linear(Value x, const char* weight, const char* bias) const {
    return matmul(b_, x, b_.swap_axes(call_.tensor(weight), 0, 1), call_.tensor(bias));
  }

  Value normalized(Value x, const char* weight, const char* bias) const {
    const Norm norm{true, call_.real("eps"), x, b_.widen(call_.tensor(weight)),
                    b_.widen(call_.tensor(bias))};
    return norm.build(b_, false).present()[0];
  }

  AttentionOperands heads(const Values& inputs, const Size& count) const {
    const Size width = inputs[0].size(1);
    Values parts;
    for (int64_t i = 0; i < 3; ++i) {
      const Value weight = b_.slice(call_.tensor("qkv_weight"), 0, width * i, width);
      const Value part = matmul(b_, inputs[i], b_.swap_axes(weight, 0, 1),
                                b_.slice(call_.tensor("qkv_bias"), 0, width * i, width));
      parts.push_back(b_.swap_axes(
          b_.reshape(part, {batches_, length_, count, floor_div(width, count)}), 1, 2));
    }
    return {parts[0], parts[1], parts[2], seen()};
  }

  Value attended(const AttentionOperands& x) const {
    const Value output = b_.swap_axes(attention(b_, x, {{"safe", int64_t{0}}}), 1, 2);
    return linear(b_.reshape(output, {batches_ * length_, output.size(2) * output.size(3)}),
                  "proj_weight", "proj_bias");
  }

 private:
  // Whatever is not zero in the mask hides its key.
  Value seen() const {
    constexpr int64_t kPaddingMask = 1;
    if (!call_.has("mask")) return {};
    const Value flags = b_.eq(call_.tensor("mask"), 0);
    const bool is_padding = flags.rank() == 2 && call_.integer("mask_type") == kPaddingMask;
    return is_padding ? b_.reshape(flags, {batches_, 1, 1, length_}) : flags;
  }

  Builder& b_;
  const Call& call_;
  Size batches_;
  Size length_;
};

Values multi_head_attention(Builder& b, const Call& call) {
  const Layer layer(b, call);
  const AttentionOperands x = layer.heads(
      {layer.rows("query"), layer.rows("key"), layer.rows("value")}, call.size("num_head"));
  const Value output = layer.batched(layer.attended(x));
  if (!call.flag("need_weights"))
    return {output, call.has_result(1) ? b.zeros(call.result(1)) : Value()};
  const Value scale = b.rsqrt(b.tensor(x.query.size(3), x.query.dtype()));
  const Value scores = matmul(b, x.query * scale, b.swap_axes(x.key, 2, 3));
  const Value weights = softmax(b, x.mask ? b.where(x.mask, scores, -HUGE_VAL) : scores);
  return {output, call.flag("average_attn_weights") ? mean(b, weights, {1}) : weights};
}

Values encoder_layer(Builder& b, const Call& call) {
  const Layer layer(b, call);
  const auto residual = [&](Value x, const char* weight, const char* bias, const auto& block) {
    return call.flag("norm_first") ? x + block(layer.normalized(x, weight, bias))
                                   : layer.normalized(x + block(x), weight, bias);
  };
  const Value mixed = residual(layer.rows("src"), "norm_weight_1", "norm_bias_1", [&](Value x) {
    return layer.attended(layer.heads({x, x, x}, call.size("num_heads")));
  });
  return {layer.batched(residual(mixed, "norm_weight_2", "norm_bias_2", [&](Value x) {
    const Value hidden = layer.linear(x, "ffn_weight_1", "ffn_bias_1");
    return layer.linear(call.flag("use_gelu") ? b.gelu(hidden) : b.max(hidden, 0), "ffn_weight_2",
                        "ffn_bias_2");
  }))};
}

const Lowering kMultiHeadAttention({"aten._native_multi_head_attention"}, multi_head_attention);
const Lowering kEncoderLayer({"aten._transformer_encoder_layer_fwd"}, encoder_layer);

}  // namespace
}  // namespace ortbridge
