// Takes from attention a mask that hides nothing. A traced model cannot see that it was given no
// mask, and builds one such as `arange(length) >= 0`.
#include "ir/constant.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

bool is_never_negative(Value x) {
  x = x.base();
  if (x.dtype() != DType::int64) return false;
  if (const Node* range = x.made_by("Range")) {
    return range->input(0).scalar() >= 0.0 && range->input(2).scalar() > 0.0;
  }
  const Node* constant = x.made_by("Constant");
  if (constant == nullptr) return false;
  const std::string_view bytes = constant->text("bytes");
  for (size_t at = 0; at < bytes.size(); at += sizeof(int64_t)) {
    if (decode_integer(bytes.substr(at), DType::int64) < 0) return false;
  }
  return true;
}

bool is_all_true(Value mask, int depth = 0) {
  constexpr int kMostDepth = 8;
  mask = mask.base();
  if (mask.dtype() != DType::boolean || depth > kMostDepth) return false;
  if (const Node* both = mask.made_by("pointwise.bit_and")) {
    return is_all_true(both->input(0), depth + 1) && is_all_true(both->input(1), depth + 1);
  }
  if (const Node* test = mask.made_by("pointwise.le")) {
    return test->input(0).scalar() == 0.0 && is_never_negative(test->input(1));
  }
  return mask.scalar() == 1.0;
}

}  // namespace

bool passes::drop_open_masks(Graph& graph) {
  constexpr int kMask = 3;
  return rewrite_nodes(graph, "ortbridge.Attention", [](Builder& b, Node& node) {
    if (!node.input(kMask) || !is_all_true(node.input(kMask))) return Values{};
    Values inputs = node.inputs;
    inputs[kMask] = Value();
    return b.rebuild(node, inputs);
  });
}

}  // namespace ortbridge
