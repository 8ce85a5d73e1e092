// Gives Gemm its frozen right operand in panels, which the prologue then writes once.
#include "ops/linear/matmul.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

Values with_packed_weight(Builder& b, const Node& gemm) {
  const Value weight = gemm.input(1);
  if (gemm.has("packed_columns") || !weight.frozen() || gemm.output().frozen() ||
      weight.rank() != 2 || !is_constant(weight.shape())) {
    return {};
  }
  // A few columns are multiplied faster as they are than padded to a panel.
  const int64_t columns = weight.size(1).value();
  if (columns <= kPanelWidth / 2) return {};
  Values inputs = gemm.inputs;
  inputs[1] = packed_weight(b, weight);
  Attributes attributes = gemm.attributes;
  attributes["packed_columns"] = columns;
  return b.fused("Gemm", inputs, gemm.output_types(), attributes);
}

}  // namespace

bool passes::pack_weights(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Gemm", with_packed_weight);
}

}  // namespace ortbridge
