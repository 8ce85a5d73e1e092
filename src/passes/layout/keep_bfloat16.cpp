// Some kernels widen bfloat16 as they read it, or round as they write, and so need no cast beside
// them.
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// How many of the node's first inputs may be bfloat16, if they all are.
int narrow_inputs(const Node& node) {
  if (node.is("ortbridge.ChannelSums")) return 2;
  return (node.is("ortbridge.Reduce") && node.text("kind") == "sum") ||
         node.is("ortbridge.CrossEntropy") || node.is("ortbridge.ChannelMoments") ||
         node.is("ortbridge.MaxPool");
}

bool read_narrow(Graph& graph) {
  return rewrite_nodes(graph, [](Builder& b, Node& node) -> Values {
    const int count = narrow_inputs(node);
    if (count == 0) return {};
    Values inputs = node.inputs;
    for (int i = 0; i < count; ++i) {
      inputs[i] = before_widening(b, inputs[i]);
      if (!inputs[i]) return {};
    }
    return b.rebuild(node, inputs);
  });
}

// Under autocast, a filter's gradient is rounded to bfloat16 and widened again.
bool round_in_place(Graph& graph) {
  return rewrite_nodes(graph, "pointwise.cast", [](Builder& b, Node& widening) -> Values {
    const ViewChain outer(widening.input(0));
    const Node* rounding = outer.base().made_by("pointwise.cast");
    if (rounding == nullptr || widening.output().dtype() != DType::float32 ||
        outer.base().dtype() != DType::bfloat16 || readers_of(outer.base()).size() != 1) {
      return {};
    }
    const ViewChain inner(rounding->input(0));
    const Node* gradient = inner.base().made_by("ortbridge.ConvWeightGrad");
    if (gradient == nullptr || readers_of(inner.base()).size() != 1) return {};
    Attributes attributes = gradient->attributes;
    attributes["round_to_bfloat16"] = 1;
    b.graph().set_position(gradient->position);
    const Values rounded =
        b.fused("ConvWeightGrad", gradient->inputs, gradient->output_types(), attributes);
    return {outer.apply(b, inner.apply(b, rounded[0]))};
  });
}

// The gradient has the dtype of the logits, so it can be narrow only if it is rounded next anyway.
bool write_narrow(Graph& graph) {
  return rewrite_nodes(graph, "pointwise.cast", [](Builder& b, Node& cast) -> Values {
    const ViewChain chain(cast.input(0));
    const Node* gradient = chain.base().made_by("ortbridge.CrossEntropyGrad");
    if (gradient == nullptr || cast.output().dtype() != DType::bfloat16 ||
        readers_of(chain.base()).size() != 1) {
      return {};
    }
    Values inputs = gradient->inputs;
    inputs[1] = before_widening(b, inputs[1]);
    if (!inputs[1]) return {};
    const Values narrow =
        b.fused("CrossEntropyGrad", inputs, {inputs[1].type()}, gradient->attributes);
    return {chain.apply(b, narrow[0])};
  });
}

}  // namespace

bool passes::keep_bfloat16(Graph& graph) {
  const bool written = write_narrow(graph);
  const bool rounded = round_in_place(graph);
  return read_narrow(graph) || written || rounded;
}

}  // namespace ortbridge
