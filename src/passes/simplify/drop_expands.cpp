// Primitives broadcast by themselves, so they read what was expanded, and compute only that much.
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {

bool passes::drop_expands(Graph& graph) {
  return rewrite_nodes(graph, [](Builder& b, Node& node) -> Values {
    if (!node.is_primitive()) return {};
    Values inputs;
    Shape shape;
    for (Value input : node.inputs) {
      const Node* expand = input.made_by("view.expand");
      shape = broadcast(shape, inputs.emplace_back(expand ? expand->input(0) : input).shape());
    }
    const Type& type = node.output().type();
    if (inputs == node.inputs || product(type.shape) == 0) return {};
    return {b.expand(b.onnx(node.op, inputs, {type.dtype, shape}), type.shape)};
  });
}

}  // namespace ortbridge
