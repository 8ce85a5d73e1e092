// Losses that want the right classes to beat the others by a margin.
#include "lowering/indexing.h"
#include "lowering/reduction.h"
#include "lowering/registry.h"

namespace ortbridge {
namespace {

enum Reduction { kNone, kMean, kSum };

// [N, C]
Value as_rows(Builder& b, Value x) { return x.rank() == 2 ? x : b.reshape(x, {1, x.numel()}); }

// From the hinges' sum for each row, [N].
Value reduced(Builder& b, const Call& call, Value sums, const Size& classes) {
  const Value losses = sums / classes;
  const int64_t reduction = call.integer("reduction");
  if (reduction == kNone) return b.reshape(losses, call.result().shape);
  return reduction == kMean ? mean(b, losses, {0}) : sum(b, losses, {0});
}

// From the gradient of the hinges' sum for each row, [N, C].
Value scaled(Builder& b, const Call& call, Value slopes) {
  const Value weights = b.unsqueeze(b.flatten(call.tensor("grad_output")), 1);
  const Size count = call.integer("reduction") == kMean ? slopes.numel() : slopes.size(1);
  return b.reshape(slopes * weights / count, call.result().shape);
}

Values multi_margin_loss(Builder& b, const Call& call) {
  const Value x = as_rows(b, call.tensor("self"));
  const Value target = b.reshape(call.tensor("target"), {x.size(0), 1});
  const Value is_target = b.eq(b.iota(x.size(1)), target);
  const Value gap = call.operand("margin") - gather_elements(b, x, 1, target) + x;
  const Value active = b.gt(gap, 0) & ~is_target;
  const Value weight = call.has("weight")
                           ? gather_slices(b, b.flatten(call.tensor("weight")), 0, {target})
                           : b.tensor(1, x.dtype());
  const bool linear = call.real("p") == 1;
  if (call.is("aten.multi_margin_loss")) {
    const Value hinges = b.where(active, (linear ? gap : gap * gap) * weight, 0);
    return {reduced(b, call, sum(b, hinges, {1}), x.size(1))};
  }
  const Value slopes = b.where(active, linear ? weight : 2 * gap * weight, 0);
  return {scaled(b, call, b.where(is_target, -sum(b, slopes, {1}, true), slopes))};
}

Values multilabel_margin_loss(Builder& b, const Call& call) {
  const Value x = as_rows(b, call.tensor("self"));
  const Value labels = as_rows(b, call.tensor("target"));
  // The pairs of classes are held in memory, which eager's loops do not need.
  unsupported_if(!Size(1 << 24).at_least(x.numel() * x.size(1)), "more than 2^24 pairs of classes");
  b.check(b.ge(labels, -1) & b.lt(labels, x.size(1)),
          "multilabel_margin_loss: target out of range");
  // A row's labels end at its first -1. `counts` says how often each class is among them.
  const Value listed = b.eq(cumsum(b, b.lt(labels, 0), 1), 0);
  const Value counts = scatter_elements(b, b.zeros(x.type()), 1, b.where(listed, labels, 0),
                                        b.cast(listed, x.dtype()), "add");
  const Value is_target = b.gt(counts, 0);
  const Value gap = 1 - b.unsqueeze(x, 2) + b.unsqueeze(x, 1);
  const Value active = b.gt(gap, 0) & b.unsqueeze(is_target, 2) & ~b.unsqueeze(is_target, 1);
  const Value slopes = b.where(active, b.unsqueeze(counts, 2), 0);
  if (call.is("aten.multilabel_margin_loss_backward")) {
    return {scaled(b, call, sum(b, slopes, {1}) - sum(b, slopes, {2}))};
  }
  return {reduced(b, call, sum(b, b.where(active, slopes * gap, 0), {1, 2}), x.size(1)),
          b.reshape(is_target, call.result(1).shape)};
}

const Lowering kMultiMargin({"aten.multi_margin_loss", "aten.multi_margin_loss_backward"},
                            multi_margin_loss);
const Lowering kMultilabelMargin({"aten.multilabel_margin_loss_forward",
                                  "aten.multilabel_margin_loss_backward"},
                                 multilabel_margin_loss);

}  // namespace
}  // namespace ortbridge
