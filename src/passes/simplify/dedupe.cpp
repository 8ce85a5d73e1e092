// Merges nodes that compute the same thing from the same inputs.
#include <unordered_map>

#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

size_t hash_of(const Node& node) {
  size_t hash = std::hash<std::string_view>()(node.op->name);
  const auto mix = [&](size_t part) { hash = hash * 1000003 + part; };
  for (Value input : node.inputs) mix(input ? input.id() : -1);
  for (const Size& size : node.output().shape()) mix(size.constant_part());
  for (const auto& [name, attribute] : node.attributes) {
    if (const auto* text = std::get_if<std::string>(&attribute)) {
      mix(std::hash<std::string>()(*text));
    } else if (const auto* sizes = std::get_if<Shape>(&attribute)) {
      for (const Size& size : *sizes) mix(size.constant_part());
    }
  }
  return hash;
}

bool same(const Node& a, const Node& b) {
  return a.op == b.op && a.inputs == b.inputs && a.attributes == b.attributes &&
         a.regions == b.regions && a.output_types() == b.output_types();
}

}  // namespace

bool passes::dedupe(Graph& graph) {
  std::unordered_multimap<size_t, const Node*> seen;
  return rewrite_nodes(graph, [&](Builder&, Node& node) -> Values {
    if (node.effect) return {};
    const size_t hash = hash_of(node);
    for (auto [entry, end] = seen.equal_range(hash); entry != end; ++entry) {
      if (same(*entry->second, node)) return entry->second->outputs;
    }
    seen.emplace(hash, &node);
    return {};
  });
}

}  // namespace ortbridge
