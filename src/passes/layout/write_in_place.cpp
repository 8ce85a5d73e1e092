// Where a few elements of an input change, as in a KV cache, writes just those. PyTorch's graph
// would build the whole new tensor and copy it back.
#include <algorithm>

#include "ir/window.h"
#include "passes/assignment.h"
#include "passes/copy.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// The operands of a scatter that follow its target.
struct Update {
  FusedName op;
  Values operands;
  Attributes attributes;
};

bool is_slice_of(Value part, Value target, int axis, const Size& start) {
  const Node* slice = part.made_by("view.slice");
  return slice != nullptr && slice->input(0) == target && slice->integer("axis") == axis &&
         slice->integer("step") == 1 && slice->sizes("start")[0] == start;
}

std::optional<Update> as_update_of_part(Builder& b, const Node& concat, Value target) {
  const auto found = as_assignment(concat, [&](Value part, int axis, const Size& start) {
    return is_slice_of(part, target, axis, start);
  });
  if (!found || !found->part) return std::nullopt;
  const auto& [part, axis, start] = *found;
  return Update{"ScatterSlicesInPlace", {part, b.iota(part.size(axis)) + start}, {{"axis", axis}}};
}

std::optional<Update> as_update(Builder& b, const Node& node, Value target) {
  if (node.is("ortbridge.Concat")) return as_update_of_part(b, node, target);
  const std::optional<FusedName> op = scatter_in_place(node);
  if (!op || node.input(0) != target) return std::nullopt;
  return Update{*op, {node.inputs.begin() + 1, node.inputs.end()}, node.attributes};
}

}  // namespace

bool passes::write_in_place(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.CopyInto", [&](Builder& b, Node& copy) -> Values {
    const Value target = copy.input(0), changed = copy.input(1);
    const Node* change = changed.producer();
    const Window window = window_of(target);
    if (change == nullptr || change->effect || !window.is_whole()) return {};
    // The write moves up to where the change is made. The old contents must be done with by then.
    for (const Reader& reader : readers_of(window.buffer)) {
      if (reader.node != &copy && reader.node != change && !depends_on(*change, *reader.node)) {
        return {};
      }
    }
    graph.set_position(change->position);
    const std::optional<Update> update = as_update(b, *change, target);
    const auto overlaps = [&](Value operand) { return operand.base() == window.buffer; };
    if (!update || std::ranges::any_of(update->operands, overlaps)) return {};
    Values inputs = update->operands;
    inputs.insert(inputs.begin(), target);
    const Value contents = b.in_place(update->op, inputs, update->attributes);
    graph.replace(changed, contents);
    return {contents};
  });
}

}  // namespace ortbridge
