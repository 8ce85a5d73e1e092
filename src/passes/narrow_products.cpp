// Gives Gemm its bfloat16 operands as they are, on a processor that multiplies them faster than
// their float32 copies.
#include "passes/pass.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

bool processor_has_bfloat16() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

Values with_narrow_operands(Builder& b, const Node& gemm) {
  Values inputs = gemm.inputs;
  for (const int i : {0, 1}) {
    inputs[i] = before_widening(b, inputs[i]);
    if (!inputs[i]) return {};
  }
  return b.rebuild(gemm, inputs);
}

bool narrow_products(Graph& graph) {
  return processor_has_bfloat16() && rewrite_nodes(graph, "ortbridge.Gemm", with_narrow_operands);
}

const Pass kNarrowProducts("narrow_products", Stage::native, narrow_products, 5);

}  // namespace
}  // namespace ortbridge
