// Gives Attention the key and value heads that a model repeats for it, unrepeated. Where there is a
// gradient, capture/grouped_heads.py has done this already.
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

// The [B, G, S, D] whose heads `x` repeats, or null.
Value unrepeated(Builder& b, Value x) {
  static const Pattern source;
  static const Pattern expanded = op("view.expand", {source});
  static const Pattern repeated = op("view.reshape", {expanded});
  const std::optional<Match> found = match(repeated, x);
  if (!found || (*found)[expanded].rank() != 5) return {};
  const Shape& all = (*found)[expanded].shape();
  const bool fits = (*found)[source].shape() == Shape{all[0], all[1], 1, all[3], all[4]} &&
                    x.shape() == Shape{all[0], all[1] * all[2], all[3], all[4]};
  return fits ? b.squeeze((*found)[source], 2) : Value();
}

Values with_grouped_heads(Builder& b, const Node& attention) {
  Values inputs = attention.inputs;
  for (const int i : {1, 2}) {
    inputs[i] = unrepeated(b, inputs[i]);
    if (!inputs[i]) return {};
  }
  return inputs[1].size(1) == inputs[2].size(1) ? b.rebuild(attention, inputs) : Values();
}

}  // namespace

bool passes::group_heads(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Attention", with_grouped_heads);
}

}  // namespace ortbridge
