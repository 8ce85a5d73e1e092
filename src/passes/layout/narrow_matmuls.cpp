// Gives matrix products, convolutions, attention and recurrent layers their bfloat16 operands as
// they are, on a processor that multiplies them faster than their float32 copies.
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"
#include "schema/depthwise.h"

namespace ortbridge {
namespace {

// The kernel would copy its operands to float32.
bool is_depthwise(const Node& node) {
  const int64_t groups = node.integer("group", 1);
  if (groups == 1) return false;
  const bool forward = node.is("ortbridge.Conv");
  const Size& outputs = forward ? node.output().size(-1) : node.input(1).size(1);
  const Size& inputs = node.input(0).size(1);
  return !is_constant({outputs, inputs}) ||
         ortbridge::is_depthwise(groups, outputs.value() / groups, inputs.value() / groups);
}

// A few queries wait for memory, and in float32 they read the keys in place.
bool has_few_queries(const Node& attention) {
  const Size& queries = attention.input(0).size(2);
  return queries.is_constant() && queries.value() <= 8;
}

// The inputs that the kernel takes in bfloat16, if they all are.
std::vector<int> multiplied_inputs(const Node& node) {
  if (node.is("ortbridge.AttentionGrad") && !has_few_queries(node)) return {0, 1, 2, 5, 6};
  if (node.is("ortbridge.Attention") && !has_few_queries(node)) return {0, 1, 2};
  if (node.is("ortbridge.Recurrent")) return node.input(6) ? std::vector{3, 6} : std::vector{3};
  if (node.is("ortbridge.RecurrentGrad")) return node.input(7) ? std::vector{6, 7} : std::vector{6};
  const bool convolves = node.is("ortbridge.Conv") || node.is("ortbridge.ConvWeightGrad");
  if (convolves ? is_depthwise(node) : !node.is("ortbridge.Gemm")) return {};
  return {0, 1};
}

Values with_narrow_operands(Builder& b, const Node& node) {
  const std::vector<int> multiplied = multiplied_inputs(node);
  if (multiplied.empty()) return {};
  Values inputs = node.inputs;
  for (const int i : multiplied) {
    inputs[i] = before_widening(b, inputs[i]);
    if (!inputs[i]) return {};
  }
  return b.rebuild(node, inputs);
}

}  // namespace

bool passes::narrow_matmuls(Graph& graph) {
  return graph.target().features.bfloat16_matmuls && rewrite_nodes(graph, with_narrow_operands);
}

}  // namespace ortbridge
