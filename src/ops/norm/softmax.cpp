#include "ops/norm/softmax.h"

#include <cmath>

#include "ops/definition.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// The fused operator `name`, which works along the last axis, along `axis`.
Value along(Builder& b, int axis, FusedName name, Values operands, Attributes attributes = {}) {
  const bool is_scalar = operands.back().rank() == 0;
  const DType dtype = widened(operands.back().dtype());
  unsupported_if(!is_float(dtype), "integers");
  for (Value& operand : operands) {
    operand = b.cast(is_scalar ? b.flatten(operand) : b.move_axis(operand, axis, -1), dtype);
  }
  const Value y = b.fused(name, operands, {operands.back().type()}, std::move(attributes))[0];
  return is_scalar ? b.reshape(y, {}) : b.move_axis(y, -1, axis);
}

Value in_steps(Builder& b, Value x, int axis, bool is_log) {
  const Value shifted = x - amax(b, x, {axis}, true), power = b.exp(shifted);
  const Value total = sum(b, power, {axis}, true);
  return is_log ? shifted - b.log(total) : power / total;
}

Value onnx_softmax(Builder& b, Value x, bool is_log) {
  // ONNX Runtime's float64 kernels lose NaN.
  if (x.dtype() == DType::float64 && x.size(-1).at_least(1)) return in_steps(b, x, -1, is_log);
  return b.onnx(is_log ? OpName("LogSoftmax") : OpName("Softmax"), {x}, x.type());
}

Values softmax_in_onnx(Builder& b, const Node& node) {
  const Value x = node.input(0);
  if (node.integer("safe", 0) == 0) return {onnx_softmax(b, x, false)};
  // Arithmetic is several times faster than Where.
  const Value masked = b.eq(amax(b, x, {-1}, true), -HUGE_VAL);
  const Value floor = b.where(masked, 0, b.tensor(-HUGE_VAL, x.dtype()));
  return {onnx_softmax(b, b.max(x, floor), false) * b.cast(~masked, x.dtype())};
}

Values log_softmax_in_onnx(Builder& b, const Node& node) {
  return {onnx_softmax(b, node.input(0), true)};
}

Value gradient_in_steps(Builder& b, Value dy, Value y, int axis, bool is_log) {
  if (is_log) return dy - b.exp(y) * sum(b, dy, {axis}, true);
  return (dy - sum(b, dy * y, {axis}, true)) * y;
}

Expansion gradient_in_onnx(bool is_log) {
  return [is_log](Builder& b, const Node& node) -> Values {
    return {gradient_in_steps(b, node.input(0), node.input(1), -1, is_log)};
  };
}

// Along the channels of an image, say, the kernels would have to transpose it there and back.
bool is_across_rows(Builder& b, const Call& call, const char* name, int axis) {
  const aten::Variable& x = call.traced(name);
  return b.target().has_our_kernels() && axis + 1 < std::ssize(x.strides) && x.strides[axis] != 1;
}

Values forward(Builder& b, const Call& call) {
  Value x = call.tensor("self");
  if (call.has("dtype")) x = b.cast(x, call.dtype("dtype"));
  const int axis = call.axis("dim", x.rank());
  const bool is_log = call.is("aten._log_softmax"), is_safe = call.is("aten._safe_softmax");
  if (!is_safe && is_across_rows(b, call, "self", axis) && x.size(axis).at_least(1)) {
    return {in_steps(b, x, axis, is_log)};
  }
  return {is_log ? along(b, axis, "LogSoftmax", {x}) : softmax(b, x, axis, is_safe)};
}

Values backward(Builder& b, const Call& call) {
  const Value dy = call.tensor("grad_output"), y = call.tensor("output");
  const int axis = call.axis("dim", y.rank());
  const bool is_log = call.is("aten._log_softmax_backward_data");
  if (is_across_rows(b, call, "output", axis)) return {gradient_in_steps(b, dy, y, axis, is_log)};
  return {along(b, axis, is_log ? FusedName("LogSoftmaxGrad") : FusedName("SoftmaxGrad"), {dy, y})};
}

const Define kSoftmax("Softmax", {.standard = softmax_in_onnx});
const Define kLogSoftmax("LogSoftmax", {.standard = log_softmax_in_onnx});
const Define kSoftmaxGrad("SoftmaxGrad", {.standard = gradient_in_onnx(false)});
const Define kLogSoftmaxGrad("LogSoftmaxGrad", {.standard = gradient_in_onnx(true)});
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
