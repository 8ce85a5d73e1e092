// Merges views, and casts, that a rewrite has brought next to each other.
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {

bool passes::merge_views(Graph& graph) {
  return rewrite_nodes(graph, [](Builder& b, Node& node) -> Values {
    const bool is_cast =
        node.is("pointwise.cast") && node.input(0).dtype() != node.output().dtype();
    if (!node.is_view() && !is_cast) return {};
    const Node* source = node.input(0).producer();
    if (source == nullptr || !(source->is(node.op) || node.input(0).scalar())) return {};
    const Value merged =
        is_cast ? b.cast(node.input(0), node.output().dtype()) : b.rebuild(node, node.inputs)[0];
    const Node* again = merged.made_by(node.op);
    return again != nullptr && again->inputs == node.inputs ? Values() : Values{merged};
  });
}

}  // namespace ortbridge
