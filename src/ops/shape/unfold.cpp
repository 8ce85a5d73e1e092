// Sliding windows along one axis: Tensor.unfold, and onnxruntime::UnfoldTensor, which copies them.
#include <algorithm>

#include "ops/definition.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

Value as_view(Builder& b, Value x, int axis, const Size& step, const Shape& shape) {
  Shape strides = dense_strides(x.shape());
  strides.push_back(strides[axis]);
  strides[axis] = strides[axis] * step;
  return b.strided(x, 0, shape, strides);
}

// A strided view would need an index for every element; this needs one for each place on the axis.
Values unfold_by_gather(Builder& b, const Node& node) {
  const int axis = static_cast<int>(node.integer("dim"));
  Type type = node.output().type();
  std::rotate(type.shape.begin() + axis + 1, type.shape.end() - 1, type.shape.end());
  const Value index =
      b.iota(type.shape[axis], 0, 2) * node.integer("step") + b.iota(node.integer("size"));
  const Value gathered = b.onnx("Gather", {node.input(0), index}, type, {{"axis", axis}});
  return {b.move_axis(gathered, axis + 1, -1)};
}

Values unfold_in_contrib(Builder& b, const Node& node) {
  if (size_of(node.output().dtype()) < 4) return {};
  return {b.onnx("com.microsoft.UnfoldTensor", node.inputs, node.output().type(), node.attributes)};
}

const Define kDefinition("UnfoldTensor", {.standard = unfold_by_gather,
                                          .contrib = unfold_in_contrib,
                                          .has_kernel = never});

// A user may have defined UnfoldTensor, with other names for its arguments.
Values unfold(Builder& b, const Call& call) {
  const Value x = call.tensor(call.name_at(0));
  const Shape& shape = call.result().shape;
  if (x.rank() == 0) return {b.reshape(x, shape)};
  const int axis = call.axis(call.name_at(1), x.rank());
  const Size step = call.size(call.name_at(3));
  if (b.target().has_our_kernels() || !step.is_constant() || !shape.back().is_constant()) {
    return {as_view(b, x, axis, step, shape)};
  }
  return b.fused("UnfoldTensor", {x}, {call.result()},
                 {{"dim", axis}, {"size", shape.back().value()}, {"step", step.value()}});
}

const Lowering kUnfold({"aten.unfold", "aten.unfold_copy", "onnxruntime.UnfoldTensor"}, unfold);

}  // namespace
}  // namespace ortbridge
