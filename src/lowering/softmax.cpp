#include "lowering/softmax.h"

#include <cmath>

#include "lowering/definition.h"
#include "lowering/reduction.h"
#include "lowering/registry.h"

namespace ortbridge {
namespace {

// The fused operator `name`, which works along the last axis, along `axis`.
Value along(Builder& b, int axis, const char* name, Values operands, Attributes attributes = {}) {
  const bool is_scalar = operands.back().rank() == 0;
  const DType dtype = widened(operands.back().dtype());
  unsupported_if(!is_float(dtype), "integers");
  for (Value& operand : operands) {
    operand = b.cast(is_scalar ? b.flatten(operand) : b.move_axis(operand, axis, -1), dtype);
  }
  const Value y = b.fused(name, operands, {operands.back().type()}, std::move(attributes))[0];
  return is_scalar ? b.reshape(y, {}) : b.move_axis(y, -1, axis);
}

Values softmax_in_onnx(Builder& b, const Node& node) {
  const Value x = node.input(0);
  const Value y = b.onnx("Softmax", {x}, x.type());
  if (node.integer("safe", 0) == 0) return {y};
  return {b.where(all(b, b.eq(x, -HUGE_VAL), {-1}, true), 0, y)};
}

Values log_softmax_in_onnx(Builder& b, const Node& node) {
  return {b.onnx("LogSoftmax", node.inputs, node.output().type())};
}

Values softmax_grad_in_onnx(Builder& b, const Node& node) {
  const Value dy = node.input(0), y = node.input(1);
  return {(dy - sum(b, dy * y, {-1}, true)) * y};
}

Values log_softmax_grad_in_onnx(Builder& b, const Node& node) {
  const Value dy = node.input(0), y = node.input(1);
  return {dy - b.exp(y) * sum(b, dy, {-1}, true)};
}

Values forward(Builder& b, const Call& call) {
  Value x = call.tensor("self");
  if (call.has("dtype")) x = b.cast(x, call.dtype("dtype"));
  const int axis = call.axis("dim", x.rank());
  if (call.is("aten._log_softmax")) return {along(b, axis, "LogSoftmax", {x})};
  return {softmax(b, x, axis, call.is("aten._safe_softmax"))};
}

Values backward(Builder& b, const Call& call) {
  const Value y = call.tensor("output");
  const char* name = call.is("aten._softmax_backward_data") ? "SoftmaxGrad" : "LogSoftmaxGrad";
  return {along(b, call.axis("dim", y.rank()), name, {call.tensor("grad_output"), y})};
}

const Define kSoftmax("Softmax", {.standard = softmax_in_onnx});
const Define kLogSoftmax("LogSoftmax", {.standard = log_softmax_in_onnx});
const Define kSoftmaxGrad("SoftmaxGrad", {.standard = softmax_grad_in_onnx});
const Define kLogSoftmaxGrad("LogSoftmaxGrad", {.standard = log_softmax_grad_in_onnx});
const Lowering kForward({"aten._softmax", "aten._safe_softmax", "aten._log_softmax"}, forward);
const Lowering kBackward({"aten._softmax_backward_data", "aten._log_softmax_backward_data"},
                         backward);

}  // namespace

Value softmax(Builder& b, Value x, int axis, bool safe) {
  return along(b, axis, "Softmax", {x}, {{"safe", int64_t{safe}}});
}

Value softmax_gradient(Builder& b, Value dy, Value y, int axis) {
  return along(b, axis, "SoftmaxGrad", {dy, y});
}

}  // namespace ortbridge
