// Classification losses. python/ortbridge/ops/loss.py says what ortbridge.cross_entropy is.
#include "ops/definition.h"
#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

constexpr int64_t kNoReduction = 0, kMeanReduction = 1;

struct Targets {
  Targets(Builder& b, Value target, const Operand& ignore_index) {
    target = b.cast(target, DType::int64);
    counted = b.ne(target, ignore_index);
    classes = b.where(counted, target, 0);
  }

  // The score of each target's class, where the classes lie along `axis`.
  Value pick(Builder& b, Value scores, int axis) const {
    if (scores.size(axis) == 0) {
      b.check(~counted, "a target is out of bounds, as there are no classes");
      return b.zeros({scores.dtype(), classes.shape()});
    }
    return b.squeeze(gather_elements(b, scores, axis, b.unsqueeze(classes, axis)), axis);
  }

  // True at each counted target's class.
  Value one_hot(Builder& b, Value scores, int axis) const {
    return b.eq(b.iota(scores.size(axis), axis, scores.rank()),
                b.unsqueeze(b.where(counted, classes, -1), axis));
  }

  Value counted, classes;
};

// One sample's scores may come with a target of shape [1].
Targets targets_of(Builder& b, const Call& call) {
  const Value target = call.tensor("target");
  return {b, call.tensor("self").rank() == 1 ? b.reshape(target, {}) : target,
          call.size("ignore_index")};
}

Value weights_of(Builder& b, const Call& call, const Targets& targets) {
  if (!call.has("weight")) return b.tensor(1, widened(call.tensor("self").dtype()));
  return gather_slices(b, b.flatten(call.tensor("weight")), 0, {targets.classes});
}

Values nll_loss(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Targets targets = targets_of(b, call);
  const Value weights = weights_of(b, call, targets);
  const Value losses = b.where(targets.counted, -targets.pick(b, x, x.rank() > 1) * weights, 0);
  const int64_t reduction = call.integer("reduction");
  if (reduction == kNoReduction && x.rank() > 1) return {losses, b.tensor(0, x.dtype())};
  const Value total = sum(b, losses, all_axes(losses));
  const Value weight = sum(b, b.where(targets.counted, weights, 0), all_axes(losses));
  return {reduction == kMeanReduction ? total / weight : total, weight};
}

Values nll_loss_backward(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const int axis = x.rank() > 1;
  const Targets targets = targets_of(b, call);
  Value grad = -call.tensor("grad_output");
  if (call.integer("reduction") == kMeanReduction) grad = grad / call.tensor("total_weight");
  grad = b.expand(grad * weights_of(b, call, targets), targets.classes.shape());
  return {b.where(targets.one_hot(b, x, axis), b.unsqueeze(grad, axis), 0)};
}

Values cross_entropy(Builder& b, const Call& call) {
  return b.fused("CrossEntropy", {b.widen(call.tensor("logits")), call.tensor("target")},
                 {call.result(0), call.result(1)},
                 {{"ignore_index", call.integer("ignore_index")}});
}

Values cross_entropy_backward(Builder& b, const Call& call) {
  const Value logits = b.widen(call.tensor("logits"));
  return b.fused("CrossEntropyGrad",
                 {call.tensor("grad"), logits, call.tensor("target"), call.tensor("totals")},
                 {logits.type()}, {{"ignore_index", call.integer("ignore_index")}});
}

Values cross_entropy_in_onnx(Builder& b, const Node& node) {
  const Value logits = node.input(0);
  const Targets targets(b, node.input(1), node.integer("ignore_index"));
  // A NaN that ReduceMax passes over still reaches the sum.
  Type column = logits.type();
  column.shape.back() = 1;
  const Value top = b.onnx("ReduceMax", {logits, b.integers({logits.rank() - 1})}, column);
  const Value shifted = logits - top;
  const Value rest = b.log(sum(b, b.exp(shifted), {-1}, true));
  return {b.where(targets.counted, b.squeeze(rest, -1) - targets.pick(b, shifted, -1), 0),
          b.concat({top, rest}, -1)};
}

Values cross_entropy_grad_in_onnx(Builder& b, const Node& node) {
  const Value logits = node.input(1), totals = node.input(3);
  const Targets targets(b, node.input(2), node.integer("ignore_index"));
  const Value grad = b.unsqueeze(b.where(targets.counted, node.input(0), 0), -1);
  const Value chance = b.exp(logits - b.slice(totals, -1, 0, 1) - b.slice(totals, -1, 1, 1));
  return {(chance - b.cast(targets.one_hot(b, logits, -1), logits.dtype())) * grad};
}

// passes/layout/keep_bfloat16.cpp makes nodes with bfloat16 logits.
bool has_kernel(const Node& node) { return node.output().dtype() != DType::float64; }

const Define kCrossEntropyDefinition("CrossEntropy",
                                     {.standard = cross_entropy_in_onnx, .has_kernel = has_kernel});
const Define kCrossEntropyGrad("CrossEntropyGrad",
                               {.standard = cross_entropy_grad_in_onnx, .has_kernel = has_kernel});
const Lowering kCrossEntropy({"ortbridge.cross_entropy"}, cross_entropy);
const Lowering kCrossEntropyBackward({"ortbridge.cross_entropy_backward"}, cross_entropy_backward);
const Lowering kNll({"aten.nll_loss_forward", "aten.nll_loss2d_forward"}, nll_loss);
const Lowering kNllBackward({"aten.nll_loss_backward", "aten.nll_loss2d_backward"},
                            nll_loss_backward);

}  // namespace
}  // namespace ortbridge
