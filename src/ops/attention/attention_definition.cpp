// Attention and its gradient in terms of other operators.
#include <cmath>

#include "ops/definition.h"
#include "ops/elementwise/random.h"
#include "ops/linear/matmul.h"
#include "ops/norm/softmax.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

class Definer {
 public:
  Definer(Builder& b, const Node& node)
      : b_(b),
        node_(node),
        query_(node.input(0)),
        key_(node.input(1)),
        value_(node.input(2)),
        addend_(addend()) {}

  Values forward() {
    const Value all_scores = scores();
    Value weights = softmax(b_, all_scores);
    if (node_.has("dropout")) weights = weights * kept();
    Values outputs{b_.swap_axes(or_zero(by_head(matmul(b_, by_group(weights), value_))), 1, 2)};
    if (node_.outputs.size() > 1 && !node_.output(1).users().empty())
      outputs.push_back(statistics(all_scores));
    return outputs;
  }

  Values backward() {
    const Value incoming = node_.input(5);
    const Value weights = or_zero(softmax(b_, scores()));
    Value dropped = weights;
    Value slopes = by_head(matmul(b_, by_group(incoming), b_.swap_axes(value_, 2, 3)));
    if (node_.has("dropout")) {
      const Value factors = kept();
      dropped = dropped * factors;
      slopes = slopes * factors;
    }
    slopes = softmax_gradient(b_, slopes, weights);
    const auto across = [&](Value x) { return b_.swap_axes(by_group(x), 2, 3); };
    Values gradients{by_head(matmul(b_, by_group(slopes), key_)) * scale(),
                     matmul(b_, across(slopes), by_group(query_)) * scale(),
                     matmul(b_, across(dropped), by_group(incoming))};
    for (Value& gradient : gradients) gradient = b_.swap_axes(gradient, 1, 2);
    gradients.push_back(slopes);
    return gradients;
  }

  Values multi_head() {
    const bool gives_statistics = node_.outputs.size() > 1 && !node_.output(1).users().empty();
    if (query_.dtype() != DType::float32 || node_.has("dropout") || gives_statistics ||
        !is_constant({query_.size(1), key_.size(1), query_.size(3), value_.size(3)}) ||
        !(node_.real("scale", 1) > 0) || query_.numel() == 0 || value_.numel() == 0) {
      return {};
    }
    const Size batches = query_.size(0), heads = query_.size(1), queries = query_.size(2);
    const auto joined = [&](Value x) {
      const Shape repeated{batches, x.size(2), x.size(1), floor_div(heads, x.size(1)), x.size(3)};
      return b_.reshape(b_.expand(b_.unsqueeze(b_.swap_axes(x, 1, 2), 3), repeated),
                        {batches, x.size(2), heads * x.size(3)});
    };
    Values inputs{joined(query_), joined(key_), joined(value_)};
    if (addend_) {
      const Shape shape = broadcast(addend_.shape(), {1, 1, queries, key_.size(2)});
      inputs.insert(inputs.end(), {Value(), Value(), b_.expand(addend_, shape)});
    }
    Attributes attributes{{"num_heads", heads.value()}};
    if (node_.has("scale")) attributes["scale"] = node_.real("scale");
    const Value output =
        b_.onnx("com.microsoft.MultiHeadAttention", inputs,
                {DType::float32, {batches, queries, heads * value_.size(3)}}, attributes);
    const Value apart = b_.reshape(output, node_.output().shape());
    const Value blind = sees_nothing();
    return {blind ? b_.where(b_.swap_axes(blind, 1, 2), 0, apart) : apart};
  }

 private:
  // The mask and causality as one tensor to add to the scores, or null.
  Value addend() {
    const Value zero = b_.tensor(0, query_.dtype());
    Value mask = node_.input(3);
    if (mask && mask.dtype() == DType::boolean) mask = b_.where(mask, zero, -HUGE_VAL);
    if (node_.integer("causal", 0) == 0) return mask;
    const Value seen = b_.le(b_.iota(key_.size(2), 1, 2), b_.iota(query_.size(2), 0, 2));
    return b_.where(seen, mask ? mask : zero, -HUGE_VAL);
  }

  // Which queries have all keys masked, with rank 4, or null. Looking at the mask costs less than
  // looking at the scores, and layers that share the mask share the answer.
  Value sees_nothing() {
    if (!node_.input(3) || node_.integer("safe", 1) == 0) return {};
    const Value rows = b_.reshape(addend_, broadcast(addend_.shape(), {1, 1, 1, 1}));
    return all(b_, b_.eq(rows, -HUGE_VAL), {-1}, true);
  }

  Value or_zero(Value by_query) {
    const Value blind = sees_nothing();
    return blind ? b_.where(blind, 0, by_query) : by_query;
  }

  Value scale() {
    if (node_.has("scale")) return b_.tensor(node_.real("scale"), query_.dtype());
    const Size width = max(query_.size(3), 1);
    if (width.is_constant()) return b_.tensor(1 / std::sqrt(width.value()), query_.dtype());
    return b_.rsqrt(b_.tensor(width, query_.dtype()));
  }

  // The queries of all heads that share keys are the rows of one matrix.
  Value by_group(Value x) {
    const Size group = key_.size(1) == x.size(1) ? 1 : floor_div(x.size(1), max(key_.size(1), 1));
    return b_.reshape(x, {x.size(0), key_.size(1), group * x.size(2), x.size(3)});
  }
  Value by_head(Value x) {
    return b_.reshape(x, {query_.size(0), query_.size(1), query_.size(2), x.size(3)});
  }

  Value scores() {
    const Value products =
        by_head(matmul(b_, by_group(query_ * scale()), b_.swap_axes(key_, 2, 3)));
    return addend_ ? products + addend_ : products;
  }

  Value kept() {
    const Shape shape{query_.size(0), query_.size(1), query_.size(2), key_.size(2)};
    return dropout_factors(b_, node_.input(4), shape, node_.real("dropout"));
  }

  Value statistics(Value all_scores) {
    if (key_.size(2) == 0) return b_.zeros(node_.output(1).type());
    const Value peak = amax(b_, all_scores, {-1}, true);
    return b_.concat({peak, or_zero(1 / sum(b_, b_.exp(all_scores - peak), {-1}, true))}, -1);
  }

  Builder& b_;
  const Node& node_;
  Value query_;
  Value key_;
  Value value_;
  Value addend_;
};

const Define kAttention(
    "Attention",
    {.standard = [](Builder& b, const Node& node) { return Definer(b, node).forward(); },
     .contrib = [](Builder& b, const Node& node) { return Definer(b, node).multi_head(); },
     .has_kernel = gives_float32});
const Define kAttentionGrad("AttentionGrad", {.standard =
                                                  [](Builder& b, const Node& node) {
                                                    return Definer(b, node).backward();
                                                  },
                                              .has_kernel = gives_float32});

}  // namespace
}  // namespace ortbridge
