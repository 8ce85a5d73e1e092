#include "ops/control/region.h"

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

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  for (Value value : values) types.push_back(value.type());
  return types;
}

std::shared_ptr<Region> build_region(const Target& target, const std::vector<Type>& inputs,
                                     const RegionBody& body) {
  // The host would have to wait for each condition.
  unsupported_if(target.has_cuda_kernels(), "control flow on a GPU");
  auto region = std::make_shared<Region>(target);
  Graph& graph = region->graph;
  for (const Type& type : inputs) {
    graph.add_input("operand_" + std::to_string(graph.inputs().size()), type);
  }
  Builder inner(graph);
  graph.set_outputs(body(inner, graph.inputs()));
  return region;
}

Values add_with_regions(Builder& b, OpName op, Values operands, const std::vector<Type>& results,
                        std::vector<std::shared_ptr<Region>> regions, Attributes attributes) {
  unsupported_if(results.empty(), "control flow that returns nothing");
  Shape symbols;
  bool has_effect = false;
  for (const auto& region : regions) {
    collect_outer_symbols(region->graph, symbols);
    has_effect = has_effect || std::ranges::any_of(region->graph.nodes(), &Node::effect);
  }
  for (size_t i = 0; i < symbols.size(); ++i) {
    operands.push_back(b.tensor(symbols[i], DType::int64));
    for (const auto& region : regions) {
      region->graph.add_input("size_" + std::to_string(i), operands.back().type());
    }
  }
  if (!symbols.empty()) attributes["symbols"] = symbols;
  Node& node = b.graph().add(op, std::move(operands), results, std::move(attributes));
  if (node.has("captured")) {
    node.attributes["captured"] = node.integer("captured") + std::ssize(symbols);
  }
  node.regions = std::move(regions);
  if (has_effect) b.graph().mark_effect(node);
  return node.outputs;
}

Values branch(Builder& b, Value condition, const Values& operands, const std::vector<Type>& results,
              const RegionBody& if_true, const RegionBody& if_false) {
  const std::vector<Type> types = types_of(operands);
  Values inputs{b.reshape(b.cast(condition, DType::boolean), {})};
  inputs.insert(inputs.end(), operands.begin(), operands.end());
  return add_with_regions(
      b, "If", inputs, results,
      {build_region(b.target(), types, if_true), build_region(b.target(), types, if_false)});
}

}  // namespace ortbridge
