#include "ops/lower.h"

#include <algorithm>

#include "ops/cuda/definitions.h"
#include "ops/cuda/torch_call.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

using Kind = aten::Variable::Kind;
using Part = SymbolSource::Part;

template <class T, class Visit>
void for_each(const aten::Argument& argument, const Visit& visit) {
  if (const auto* found = std::get_if<T>(&argument.held)) visit(*found);
  if (const auto* items = std::get_if<std::vector<aten::Argument>>(&argument.held)) {
    for (const aten::Argument& item : *items) for_each<T>(item, visit);
  }
}

bool mentions(const Size& size, const std::string& symbol) {
  std::vector<std::string> symbols;
  size.collect_symbols(symbols);
  return std::ranges::count(symbols, symbol) != 0;
}

// All that follows this value may be built from the symbol, so the symbol is read from it.
Value first_with_symbol(Value value, const std::string& symbol) {
  for (Value input : value.producer() != nullptr ? value.producer()->inputs : Values()) {
    const auto has_symbol = [&](const Size& size) { return mentions(size, symbol); };
    if (input && std::ranges::any_of(input.shape(), has_symbol)) {
      return first_with_symbol(input, symbol);
    }
  }
  return value;
}

bool all_results_empty(const aten::Graph& graph, const aten::Node& node) {
  return !node.barrier && !node.results.empty() && std::ranges::all_of(node.results, [&](int id) {
    return id >= 0 && graph.values[id].kind == Kind::tensor &&
           product(graph.values[id].type.shape) == 0;
  });
}

// Nothing in a branch can be left to PyTorch or to Python.
std::string refusal_in(const aten::Graph& branch, const Target& target) {
  const Lowerer lowerer(branch);
  for (int index = 0; index < branch.nodes.size(); ++index) {
    const aten::Node& node = branch.nodes[index];
    if (node.kind == aten::Node::Kind::python ||
        (node.kind == aten::Node::Kind::size && lowerer.defines_symbol(index))) {
      return "has a branch that needs Python";
    }
    if (const std::string reason = lowerer.refusal(index, target); !reason.empty()) {
      return "has a branch in which " + (node.op.empty() ? "a size" : node.op) + ' ' + reason;
    }
  }
  return "";
}

}  // namespace

std::vector<SymbolSource> symbol_sources(const aten::Graph& graph, int index) {
  const aten::Variable& value = graph.values[index];
  std::vector<SymbolSource> sources;
  const auto offer = [&](const Size& size, Part part, int axis) {
    if (auto symbol = size.linear_symbol()) {
      sources.push_back({std::move(*symbol), index, part, axis, size.terms()[0].coefficient,
                         size.constant_part()});
    }
  };
  if (value.kind == Kind::integer) offer(value.integer, Part::integer, 0);
  if (value.kind != Kind::tensor) return sources;
  const Shape& sizes = value.type.shape;
  for (int d = 0; d < sizes.size(); ++d) offer(sizes[d], Part::size, d);
  for (int d = 0; d < sizes.size(); ++d) {
    if (sizes[d] != 1) offer(value.strides[d], Part::stride, d);
  }
  return sources;
}

void collect_symbols(const aten::Variable& value, std::vector<std::string>& names) {
  value.integer.collect_symbols(names);
  for (const Size& size : value.type.shape) size.collect_symbols(names);
  for (const Size& stride : value.strides) stride.collect_symbols(names);
}

std::vector<int> tensor_arguments(const aten::Node& node) {
  std::vector<int> tensors;
  for (const auto& [name, argument] : node.arguments) {
    for_each<aten::ValueId>(argument, [&](aten::ValueId id) { tensors.push_back(id.index); });
  }
  return tensors;
}

std::vector<std::string> symbols_of(const aten::Graph& graph, const aten::Node& node) {
  std::vector<std::string> names;
  for (const auto& [name, argument] : node.arguments) {
    for_each<Size>(argument, [&](const Size& size) { size.collect_symbols(names); });
  }
  for (const int id : tensor_arguments(node)) collect_symbols(graph.values[id], names);
  for (const int id : node.results) {
    if (id >= 0) collect_symbols(graph.values[id], names);
  }
  return names;
}

bool can_lower(const aten::Graph& graph, const Target& target) {
  // Symbols that appear only in the results are not this node's own.
  aten::Graph given = graph;
  for (const std::string& symbol : symbols_of(graph, graph.nodes.at(0))) {
    given.values.push_back({.kind = Kind::integer, .integer = Size::symbol(symbol)});
  }
  return graph.nodes[0].refusal.empty() && Lowerer(given).refusal(0, target).empty();
}

Lowerer::Lowerer(const aten::Graph& source, std::optional<int> position)
    : source_(source), position_(position), trial_values_(source.values.size()) {
  // A stride is the last resort, as a caller may hand us a tensor with other strides.
  for (const bool from_strides : {false, true}) {
    for (int index = 0; index < source.values.size(); ++index) {
      for (const SymbolSource& found : symbol_sources(source, index)) {
        if ((found.part == Part::stride) != from_strides) continue;
        const auto [entry, fresh] = sources_.emplace(found.symbol, found);
        const auto is_input = [&](int id) { return !source.values[id].producer; };
        if (!fresh && is_input(index) && !is_input(entry->second.value)) entry->second = found;
      }
    }
  }
}

const SymbolSource* Lowerer::source_of(const std::string& symbol) const {
  const auto found = sources_.find(symbol);
  return found == sources_.end() ? nullptr : &found->second;
}

bool Lowerer::defines_symbol(int node) const {
  return std::ranges::any_of(sources_, [&](const auto& entry) {
    return source_.values[entry.second.value].producer == node;
  });
}

void Lowerer::bind_symbols(Builder& b, int result, Value lowered) const {
  for (const auto& [symbol, source] : sources_) {
    if (source.value != result) continue;
    unsupported_if(source.part == Part::stride, "strides that depend on the data");
    Value number;
    if (source.part == Part::integer) {
      number = b.reshape(b.cast(lowered, DType::int64), {1});
    } else if (!mentions(lowered.size(source.axis), symbol)) {
      number = b.sizes({lowered.size(source.axis)});
    } else {
      const Value measured = first_with_symbol(lowered, symbol);
      const auto place = std::ranges::find(measured.shape(), lowered.size(source.axis));
      unsupported_if(place == measured.shape().end(), "a size that depends on the data");
      const int64_t axis = place - measured.shape().begin();
      number =
          b.onnx("Shape", {measured}, {DType::int64, {1}}, {{"start", axis}, {"end", axis + 1}});
    }
    if (source.shift != 0) number = number - source.shift;
    // A node of its own, which no pass merges with the readers of the symbol.
    b.graph().bind(symbol, b.onnx("Identity", {number / source.scale}, number.type()));
  }
}

void Lowerer::lower(Builder& b, int index, Values& values) const {
  if (source_.nodes[index].kind == aten::Node::Kind::size) return;
  const bool is_ours =
      !b.target().has_cuda_kernels() || try_lowering(index, b.target(), By::us).empty();
  lower(b, index, values, is_ours ? By::us : By::torch);
}

void Lowerer::lower(Builder& b, int index, Values& values, By by) const {
  const aten::Node& node = source_.nodes[index];
  b.graph().set_position(position_.value_or(index));
  Values results;
  if (all_results_empty(source_, node) && !defines_symbol(index)) {
    for (const int id : node.results) results.push_back(b.zeros(source_.values[id].type));
  } else if (by == By::torch) {
    results = call_torch(b, source_, node, values);
  } else {
    results = (*find_lowering(node.op))(b, Call(b, source_, node, values));
  }
  results.resize(node.results.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const int id = node.results[i];
    if (id < 0) continue;
    if (!results[i]) throw std::logic_error("the lowering of " + node.op + " lacks a result");
    bind_symbols(b, id, results[i]);
    if (source_.values[id].kind == Kind::tensor) {
      values[id] = conform(b, results[i], source_.values[id].type, node.op);
    }
  }
}

std::string Lowerer::try_lowering(int index, const Target& target, By by) const {
  const aten::Node& node = source_.nodes[index];
  Graph trial(target);
  Builder b(trial);
  for (const int id : tensor_arguments(node)) {
    trial_values_[id] = trial.add_input("x", source_.values[id].type);
  }
  try {
    lower(b, index, trial_values_, by);
    for (const int id : node.results) {
      if (id >= 0 && source_.values[id].kind == Kind::tensor) trial.add_output(trial_values_[id]);
    }
    expand_definitions(trial);
    if (!target.has_our_kernels()) expand_primitives(trial);
    if (target.has_cuda_kernels()) require_cuda_kernels(trial, node.op);
  } catch (const Unsupported& what) {
    return std::string("has no lowering for ") + what.what();
  } catch (const std::exception& error) {
    throw std::logic_error("ortbridge: lowering " + node.op + " (" + node.location +
                           ") failed: " + error.what());
  }
  return "";
}

std::string Lowerer::refusal(int index, const Target& target) const {
  const aten::Node& node = source_.nodes[index];
  if (!node.refusal.empty()) return node.refusal;
  for (const std::vector<int>& ids : {tensor_arguments(node), node.results}) {
    for (const int id : ids) {
      if (id >= 0 && source_.values[id].kind == Kind::other) {
        return "has no lowering for " + source_.values[id].description;
      }
    }
  }
  for (const std::string& symbol : symbols_of(source_, node)) {
    if (source_of(symbol) == nullptr) return "has no lowering for the size " + symbol;
  }
  if (node.kind == aten::Node::Kind::size) return "";
  if (find_lowering(node.op) == nullptr &&
      !(all_results_empty(source_, node) && !defines_symbol(index))) {
    return "has no lowering";
  }
  for (const auto& branch : node.branches) {
    if (std::string reason = refusal_in(*branch, target); !reason.empty()) return reason;
  }
  const std::string reason = try_lowering(index, target, By::us);
  const bool torch_may = target.has_cuda_kernels() && !reason.empty();
  return torch_may && try_lowering(index, target, By::torch).empty() ? "" : reason;
}

}  // namespace ortbridge
