#include "ir/rewrite.h"

namespace ortbridge {

bool rewrite_nodes(Graph& graph, OpName op, const Replacement& replacement) {
  return rewrite_nodes(
      graph, [&](Builder& b, Node& node) { return node.is(op) ? replacement(b, node) : Values(); });
}

bool rewrite_nodes(Graph& graph, const Replacement& replacement) {
  Builder b(graph);
  bool changed = false;
  for (Node* node : graph.nodes()) {
    if (node->removed) continue;
    graph.set_position(node->position);
    const int first_new = graph.node_count();
    const Values values = replacement(b, *node);
    if (!values.empty() && values != node->outputs) {
      graph.replace(*node, values);
      changed = true;
    }
    graph.remove_unused_since(first_new);
  }
  return changed;
}

}  // namespace ortbridge
