// Has attention read a cache where it lies, and not the copy that Append gives.
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

bool is_cast(Value x) { return x.made_by("pointwise.cast") != nullptr; }

// Null unless attention alone reads it. A store of 16-bit floats holds them as float32, so their
// way there and back changes nothing.
const Node* append_behind(Value x) {
  if (is_cast(x) && x.only_user() && is_cast(x.producer()->input(0))) {
    const Value narrow = x.producer()->input(0), wide = narrow.producer()->input(0);
    const Node* append = wide.made_by("ortbridge.Append");
    const bool is_exact = append != nullptr && is_cast(append->input(2)) &&
                          append->input(2).producer()->input(0).dtype() == narrow.dtype();
    return is_exact && narrow.only_user() && wide.only_user() ? append : nullptr;
  }
  return x.only_user() ? x.made_by("ortbridge.Append") : nullptr;
}

Values in_cache(Builder& b, const Node& attention) {
  const Node* keys = append_behind(attention.input(1));
  const Node* values = append_behind(attention.input(2));
  const bool has_statistics = attention.outputs.size() > 1 && !attention.outputs[1].users().empty();
  if (keys == nullptr || values == nullptr || has_statistics || attention.has("dropout") ||
      keys->input(1) != values->input(1) || keys->integer("slot") != values->integer("slot")) {
    return {};
  }
  Attributes attributes = attention.attributes;
  attributes["slot"] = keys->integer("slot");
  Values results = b.fused("CachedAttention",
                           {attention.input(0), keys->input(2), values->input(2),
                            attention.input(3), keys->input(1), keys->input(0), values->input(0)},
                           {attention.output().type()}, attributes);
  results.resize(attention.outputs.size());
  return results;
}

}  // namespace

bool passes::attend_in_cache(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Attention", in_cache);
}

}  // namespace ortbridge
