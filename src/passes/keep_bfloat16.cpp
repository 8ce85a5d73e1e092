// Sums and cross-entropy widen bfloat16 as they read it, so they need no float32 copy.
#include "passes/pass.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

bool read_narrow(Graph& graph) {
  return rewrite_nodes(graph, "", [](Builder& b, Node& node) -> Values {
    const bool is_sum = node.is("ortbridge.Reduce") && node.text("kind") == "sum";
    if (!is_sum && !node.is("ortbridge.CrossEntropy")) return {};
    Values inputs = node.inputs;
    inputs[0] = before_widening(b, inputs[0]);
    return inputs[0] ? b.rebuild(node, inputs) : Values();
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

bool keep_bfloat16(Graph& graph) {
  const bool written = write_narrow(graph);
  return read_narrow(graph) || written;
}

const Pass kKeepBfloat16("keep_bfloat16", Stage::native, keep_bfloat16);

}  // namespace
}  // namespace ortbridge
