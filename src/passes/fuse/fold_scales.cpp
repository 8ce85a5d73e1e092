// Moves a constant factor of an operand of Gemm or Attention into the node's own scale.
#include "passes/fuse/factor.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

Values with_scales_folded(Builder& b, const Node& node, RealName attribute, double scale) {
  if (node.output().dtype() != DType::float32) return {};
  Values inputs = node.inputs;
  for (const int i : {0, 1}) {
    const ViewChain chain(inputs[i]);
    const std::optional<Scaled> scaled = split_factor(chain.base());
    if (!scaled || chain.base().frozen() || readers_of(chain.base()).size() != 1) continue;
    inputs[i] = chain.apply(b, scaled->value);
    scale *= scaled->factor;
  }
  if (inputs == node.inputs) return {};
  Attributes attributes = node.attributes;
  attributes[attribute] = scale;
  return b.graph().add(node.op, inputs, node.output_types(), attributes).outputs;
}

}  // namespace

bool passes::fold_scales(Graph& graph) {
  return rewrite_nodes(graph, [](Builder& b, const Node& node) -> Values {
    if (node.is("ortbridge.Gemm"))
      return with_scales_folded(b, node, "alpha", node.real("alpha", 1));
    if (!node.is("ortbridge.Attention") || !node.has("scale")) return {};
    return with_scales_folded(b, node, "scale", node.real("scale"));
  });
}

}  // namespace ortbridge
