#include "plan/index_checks.h"

#include "ir/builder.h"
#include "schema/view_table.h"

namespace ortbridge::plan {

// Our gather on the CPU does the checking, in a vector as long as the axis that repeats one byte.
void check_indices_on_host(Graph& graph) {
  Builder b(graph);
  for (const Node* node : graph.nodes()) {
    if (!node->is("Gather") && !node->is("GatherElements") && !node->is("ScatterElements"))
      continue;
    const Value index = node->input(1);
    const Size& length = node->input(0).size(static_cast<int>(node->integer("axis", 0)));
    graph.set_position(node->position);
    const Values inputs{b.sizes({1, 0, length, 0, kWholeBuffer}), b.tensor(0, DType::uint8), index};
    const Values picked =
        b.fused("GatherSlices", inputs, {{DType::uint8, index.shape()}}, {{"wrap", 1}});
    graph.mark_effect(*picked[0].producer());
  }
}

}  // namespace ortbridge::plan
