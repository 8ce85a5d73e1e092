// Casts many inputs in one launch. Under autocast, each weight and each bias would take its own.
#include <algorithm>

#include "ir/window.h"
#include "ops/cuda/torch_call.h"
#include "passes/copy.h"
#include "passes/passes.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// A group's results all live from its first reader on.
constexpr int64_t kMostElements = int64_t{1} << 25;

// Whether the cast has no neighbour to be fused with, and its result keeps its order.
bool stands_alone(const Node& cast) {
  const Value x = cast.input(0);
  const auto takes_it_as_it_is = [](const Reader& reader) {
    return (reader.node->is(kTorchOp) || reader.node->is("return")) &&
           (!needs_dense(*reader.node, reader.view) || window_of(reader.view).is_whole());
  };
  const auto writes = [](const Reader& reader) { return reader.node->in_place; };
  return x.base().producer() == nullptr && window_of(x).is_whole() && !needs_copy(x) &&
         is_constant(x.shape()) && !has_many_readers(x.base()) &&
         std::ranges::all_of(readers_of(cast.output()), takes_it_as_it_is) &&
         std::ranges::none_of(readers_of(x.base()), writes);
}

struct Group {
  std::vector<Node*> casts;
  int64_t elements = 0;
};

}  // namespace

bool passes::cast_together(Graph& graph) {
  std::map<std::pair<DType, DType>, std::vector<Group>> by_dtypes;
  for (Node* node : graph.nodes()) {
    if (!node->is("pointwise.cast") || !stands_alone(*node)) continue;
    std::vector<Group>& groups = by_dtypes[{node->input(0).dtype(), node->output().dtype()}];
    if (groups.empty() || groups.back().casts.size() == kMostCasts ||
        groups.back().elements >= kMostElements) {
      groups.emplace_back();
    }
    groups.back().casts.push_back(node);
    groups.back().elements += node->output().numel().value();
  }
  bool changed = false;
  Builder b(graph);
  for (const auto& [dtypes, groups] : by_dtypes) {
    for (const auto& [casts, elements] : groups) {
      if (casts.size() < 2) continue;
      Values inputs;
      std::vector<Type> types;
      for (const Node* cast : casts) {
        inputs.push_back(cast->input(0));
        types.push_back(cast->output().type());
      }
      graph.set_position(casts[0]->position);
      const Values outputs =
          b.fused("CastAll", inputs, types, {{"to", static_cast<int64_t>(dtypes.second)}});
      for (size_t i = 0; i < casts.size(); ++i) graph.replace(casts[i]->output(), outputs[i]);
      changed = true;
    }
  }
  return changed;
}

}  // namespace ortbridge
