#include "ir/rewrite.h"

namespace ortbridge {

bool rewrite_nodes(Graph& graph, std::string_view op,
                   const std::function<Values(Builder&, Node&)>& replacement) {
  Builder b(graph);
  bool changed = false;
  for (Node* node : graph.nodes()) {
    if (node->removed || (!op.empty() && !node->is(op))) continue;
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
