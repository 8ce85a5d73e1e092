// Gives Gemm a weight of 16 or 8 bits as it is stored. The kernel widens it as it reads it.
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

Values with_narrow_weight(Builder& b, const Node& gemm) {
  if (gemm.input(0).dtype() != DType::float32) return {};
  for (const DType dtype : {DType::bfloat16, DType::float16, DType::int8}) {
    Values inputs = gemm.inputs;
    inputs[1] = before_widening(b, inputs[1], dtype);
    if (inputs[1] && (inputs[1].frozen() || inputs[1].base().producer() == nullptr)) {
      return b.rebuild(gemm, inputs);
    }
  }
  return {};
}

}  // namespace

bool passes::keep_narrow_weights(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Gemm", with_narrow_weight);
}

}  // namespace ortbridge
