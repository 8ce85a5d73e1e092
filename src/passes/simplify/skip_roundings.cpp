// A 16-bit model that computes in float32 would round each result and widen it again. Beside a long
// sum, whose last bits are never eager's anyway, that only costs time and precision.
#include <algorithm>

#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

bool is_long_sum(const Node* node) {
  return node != nullptr && (node->is("ortbridge.Gemm") || node->is("ortbridge.Attention") ||
                             node->is("ortbridge.LayerNorm") || node->is("ortbridge.RMSNorm"));
}

bool has_widened_weights(Graph& graph, DType half) {
  return std::ranges::any_of(graph.nodes(), [&](const Node* node) {
    return node->is("ortbridge.Gemm") && node->input(0).dtype() == DType::float32 &&
           node->input(1).dtype() == half;
  });
}

Values unrounded(Builder& b, const Node& widening, DType half) {
  const ViewChain chain(widening.input(0));
  const Node* rounding = chain.base().made_by("pointwise.cast");
  if (rounding == nullptr || chain.base().dtype() != half || chain.base().frozen() ||
      widening.output().dtype() != DType::float32 || rounding->input(0).dtype() != DType::float32) {
    return {};
  }
  const Node* source = rounding->input(0).base().producer();
  // The graph may overwrite an input between the two casts.
  if (source == nullptr || source->in_place) return {};
  const auto sums = [](const Reader& reader) { return is_long_sum(reader.node); };
  if (!is_long_sum(source) && !std::ranges::all_of(readers_of(widening.output()), sums)) return {};
  return {chain.apply(b, rounding->input(0))};
}

}  // namespace

bool passes::skip_roundings(Graph& graph) {
  bool changed = false;
  for (const DType half : {DType::bfloat16, DType::float16}) {
    const auto skip = [&](Builder& b, const Node& cast) { return unrounded(b, cast, half); };
    if (has_widened_weights(graph, half)) changed |= rewrite_nodes(graph, "pointwise.cast", skip);
  }
  return changed;
}

}  // namespace ortbridge
