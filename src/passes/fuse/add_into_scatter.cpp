// y + scatter_add(zeros, ...) is scatter_add(y, ...), which spares two passes over a large table
// where an embedding shares its weight with the output layer.
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {

bool passes::add_into_scatter(Graph& graph) {
  const Pattern y;
  const Pattern sums =
      (op("ortbridge.ScatterSlices", {0.0}) | op("ortbridge.ScatterElements", {0.0})).used_once();
  return rewrite(graph, y + sums, [&](Builder& b, const Match& m) {
    const Node& scatter = m.node(sums);
    if (scatter.text("reduction") != "add" || m[y].type() != m[sums].type()) return Value();
    // Each addend is now rounded against y. A running count would lose them all.
    const Node* source = m[y].base().producer();
    if (source == nullptr || !(source->is("ortbridge.Gemm") || source->is(scatter.op)))
      return Value();
    Values inputs = scatter.inputs;
    inputs[0] = m[y];
    return b.rebuild(scatter, inputs)[0];
  });
}

}  // namespace ortbridge
