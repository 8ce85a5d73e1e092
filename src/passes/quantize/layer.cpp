#include "passes/quantize/layer.h"

#include "passes/view_chain.h"
#include "schema/weight_layouts.h"

namespace ortbridge::quantization {

// The cast comes last, so that a table and a linear layer that are tied give the same value.
Value matrix_of(Builder& b, const Layer& layer) {
  Value weight = layer.node->input(layer.operand);
  if (const Node* cast = weight.made_by("pointwise.cast");
      cast != nullptr && is_half(cast->input(0).dtype())) {
    weight = cast->input(0);
  }
  while (weight.rank() > 2) weight = b.select(weight, 0, 0);
  if (layer.operand == 0) weight = b.swap_axes(weight, 0, 1);
  return b.cast(weight, DType::float32);
}

Value apply_linear(Builder& b, const Layer& layer,
                   const std::function<Value(Value rows, Value addend)>& multiply) {
  const auto turned = [&](Value x) { return layer.operand == 0 ? b.swap_axes(x, -1, -2) : x; };
  const Value result = layer.node->output();
  Shape shape = turned(result).shape();
  const Size rows = product(Shape(shape.begin(), shape.end() - 1));
  Value addend = layer.node->input(2);
  if (addend && (layer.operand == 0 || addend.rank() > 1)) {
    addend = b.reshape(turned(b.expand(addend, result.shape())), {rows, layer.columns});
  }
  shape.back() = layer.depth;
  const Value x = b.expand(turned(layer.node->input(1 - layer.operand)), shape);
  shape.back() = layer.columns;
  return turned(b.reshape(multiply(b.reshape(x, {rows, layer.depth}), addend), shape));
}

Value in_whole_groups(Builder& b, Value x, int axis) {
  const int64_t rest = x.size(axis).value() % kGroupDepth;
  return rest == 0 ? x : b.pad(x, normal_axis(axis, x.rank()), 0, kGroupDepth - rest);
}

}  // namespace ortbridge::quantization
