#include "passes/copy.h"

#include <algorithm>

#include "passes/program_draft.h"

namespace ortbridge {
namespace {

std::string copy_program(DType dtype) {
  return "input " + std::string(name_of(dtype)) + "; output %0";
}

}  // namespace

Value dense_copy(Builder& b, Value x) {
  return b.fused("Pointwise", {x}, {x.type()}, {{"program", copy_program(x.dtype())}})[0];
}

bool is_copy(const Node& node) {
  return node.is(kPointwiseOp) && node.text("program") == copy_program(node.output().dtype());
}

std::optional<FusedName> scatter_in_place(const Node& node) {
  if (node.is("ortbridge.ScatterSlices")) return FusedName("ScatterSlicesInPlace");
  if (node.is("ortbridge.ScatterElements")) return FusedName("ScatterElementsInPlace");
  return std::nullopt;
}

void allow_any_strides(Graph& graph, size_t first) {
  if (first >= graph.outputs().size()) return;
  for (Node* user : graph.outputs()[first].users()) {
    if (user->is("return")) user->attributes["first_free"] = static_cast<int64_t>(first);
  }
}

bool needs_dense(const Node& reader, Value view) {
  if (!reader.is("return")) return !reader.is_fused() || reader.integer("needs_order", 0) != 0;
  const auto place = std::ranges::find(reader.inputs, view) - reader.inputs.begin();
  return place < reader.integer("first_free", place + 1);
}

}  // namespace ortbridge
