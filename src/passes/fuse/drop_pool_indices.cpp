// PyTorch's graph asks for the indices of max pooling even in inference.
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

Values without_indices(Builder& b, Node& node) {
  if (node.outputs.size() < 2 || !node.output(1).users().empty()) return {};
  return {b.onnx(node.op, node.inputs, node.output().type(), node.attributes), Value()};
}

}  // namespace

bool passes::drop_pool_indices(Graph& graph) {
  const bool changed = rewrite_nodes(graph, "ortbridge.MaxPool", without_indices);
  return rewrite_nodes(graph, "ortbridge.AdaptiveMaxPool", without_indices) || changed;
}

}  // namespace ortbridge
