#include "ops/branch.h"

#include <algorithm>

namespace ortbridge {
namespace {

// Adds the symbols that the graph uses, and neither binds nor can read from an input's shape.
void collect_outer_symbols(Graph& graph, Shape& symbols) {
  std::vector<std::string> used, readable;
  const auto collect = [&](const Shape& shape) {
    for (const Size& size : shape) size.collect_symbols(used);
  };
  for (Value input : graph.inputs()) {
    collect(input.shape());
    for (const Size& size : input.shape()) {
      if (const auto symbol = size.linear_symbol()) readable.push_back(*symbol);
    }
  }
  for (const Node* node : graph.nodes()) {
    for (Value output : node->outputs) collect(output.shape());
    for (const auto& [name, attribute] : node->attributes) {
      if (const auto* sizes = std::get_if<Shape>(&attribute)) collect(*sizes);
    }
  }
  for (const std::string& name : used) {
    const Size symbol = Size::symbol(name, Size::kUnbounded);
    if (!graph.binding(name) && std::ranges::count(readable, name) == 0 &&
        std::ranges::count(symbols, symbol) == 0) {
      symbols.push_back(symbol);
    }
  }
}

}  // namespace

Values branch(Builder& b, Value condition, const Values& operands, const std::vector<Type>& results,
              const Branch& if_true, const Branch& if_false) {
  // The host would have to wait for the condition.
  unsupported_if(b.target().has_cuda_kernels(), "a branch on a GPU");
  unsupported_if(results.empty(), "branches that return nothing");
  std::vector<std::shared_ptr<Region>> regions;
  Shape symbols;
  bool has_effect = false;
  for (const Branch* side : {&if_true, &if_false}) {
    Graph& graph = regions.emplace_back(std::make_shared<Region>(b.target()))->graph;
    for (Value operand : operands) {
      graph.add_input("operand_" + std::to_string(graph.inputs().size()), operand.type());
    }
    Builder inner(graph);
    graph.set_outputs((*side)(inner, graph.inputs()));
    collect_outer_symbols(graph, symbols);
    has_effect = has_effect || std::ranges::any_of(graph.nodes(), &Node::effect);
  }

  Values inputs{b.reshape(b.cast(condition, DType::boolean), {})};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  for (size_t i = 0; i < symbols.size(); ++i) {
    inputs.push_back(b.tensor(symbols[i], DType::int64));
    for (const auto& region : regions) {
      region->graph.add_input("size_" + std::to_string(i), inputs.back().type());
    }
  }
  Attributes attributes;
  if (!symbols.empty()) attributes["symbols"] = symbols;
  Node& node = b.graph().add("If", inputs, results, attributes);
  node.regions = std::move(regions);
  if (has_effect) b.graph().mark_effect(node);
  return node.outputs;
}

}  // namespace ortbridge
