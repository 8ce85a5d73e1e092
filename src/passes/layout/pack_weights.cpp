// Gives Gemm its frozen right operand in panels, which the prologue then writes once.
#include "passes/passes.h"
#include "passes/pattern.h"
#include "schema/panel.h"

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
  // bfloat16 is packed in pairs along the summed axis.
  const int64_t joined = weight.dtype() == DType::bfloat16 ? 2 : 1;
  const Type panels{
      weight.dtype(),
      {ceil_div(columns, kPanelWidth), ceil_div(weight.size(0), joined), kPanelWidth * joined}};
  Values inputs = gemm.inputs;
  inputs[1] = b.fused("PackWeight", {weight}, {panels})[0];
  Attributes attributes = gemm.attributes;
  attributes["packed_columns"] = columns;
  return b.fused("Gemm", inputs, gemm.output_types(), attributes);
}

}  // namespace

bool passes::pack_weights(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Gemm", with_packed_weight);
}

}  // namespace ortbridge
