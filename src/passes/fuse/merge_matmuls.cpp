// Joins the frozen linear layers that read one matrix, such as attention's three. That matrix is
// then read, and perhaps quantized, once, and the threads meet once.
#include <algorithm>

#include "ir/window.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"
#include "schema/weight_layouts.h"

namespace ortbridge {
namespace {

// Whether elementwise work reads the value in its own order, and so would be an epilogue. Work that
// also reads parts of it, as a rotary embedding does, would not.
bool invites_epilogue(Value value) {
  bool reads_whole = false, reads_part = false;
  for (const Reader& reader : readers_of(value)) {
    if (reader.node->is("return")) return true;
    if (reader.node->is_primitive())
      (window_of(reader.view).is_whole() ? reads_whole : reads_part) = true;
  }
  return reads_whole && !reads_part;
}

bool can_join(const Node& gemm) {
  if (!gemm.is("ortbridge.Gemm") || gemm.removed || gemm.output().rank() != 2) return false;
  const Node* packing = gemm.input(1).made_by("ortbridge.PackWeight");
  const Value bias = gemm.input(2);
  return packing != nullptr && packing->output().frozen() && packing->output().only_user() &&
         gemm.integer("packed_columns") % kGroupColumns == 0 &&
         (!bias || (bias.frozen() && bias.shape() == Shape{gemm.output().size(1)})) &&
         !invites_epilogue(gemm.output());
}

bool are_alike(const Node& a, const Node& b) {
  Attributes attributes = b.attributes;
  attributes["packed_columns"] = a.integer("packed_columns");
  return attributes == a.attributes && a.input(0) == b.input(0) &&
         a.input(1).dtype() == b.input(1).dtype();
}

void join(Graph& graph, const std::vector<Node*>& group) {
  Builder b(graph);
  graph.set_position(std::ranges::min(group, {}, &Node::position)->position);
  Values panels, biases, results;
  int64_t columns = 0;
  for (const Node* gemm : group) {
    panels.push_back(gemm->input(1));
    const Value bias = gemm->input(2);
    biases.push_back(bias ? bias : b.zeros({DType::float32, {gemm->output().size(1)}}));
    results.push_back(gemm->output());
    columns += gemm->integer("packed_columns");
  }
  const bool has_bias = std::ranges::any_of(group, [](const Node* n) { return !!n->input(2); });
  const Value x = group[0]->input(0);
  Attributes attributes = group[0]->attributes;
  attributes["packed_columns"] = columns;
  const Value product =
      b.fused("Gemm", {x, b.concat(panels, 0), has_bias ? b.concat(biases, 0) : Value()},
              {{DType::float32, {x.size(0), columns}}}, attributes)[0];
  for (Size first = 0; const Value result : results) {
    graph.replace(result, b.slice(product, 1, first, result.size(1)));
    first = first + result.size(1);
  }
}

}  // namespace

bool passes::merge_matmuls(Graph& graph) {
  bool changed = false;
  for (const Node* gemm : graph.nodes()) {
    if (!can_join(*gemm) || has_many_readers(gemm->input(0))) continue;
    std::vector<Node*> group;
    for (Node* other : gemm->input(0).users()) {
      if (can_join(*other) && are_alike(*gemm, *other)) group.push_back(other);
    }
    if (group.size() < 2) continue;
    std::ranges::stable_sort(group, {}, &Node::position);
    join(graph, group);
    changed = true;
  }
  return changed;
}

}  // namespace ortbridge
