// ONNX Runtime picks its own order for independent nodes. Our kernels are chained by the schedule;
// these take the token that the one before gives.
#include "passes/passes.h"

namespace ortbridge {

bool passes::chain_collectives(Graph& graph) {
  bool changed = false;
  Value token;
  for (Node* node : graph.nodes()) {
    if (!node->effect || !node->has("group")) continue;
    if (token && !node->input(2)) {
      graph.set_inputs(*node, {node->input(0), node->input(1), token});
      changed = true;
    }
    token = node->output(1);
  }
  return changed;
}

}  // namespace ortbridge
