// Lowers the nodes of an ATen graph through the registry.
#pragma once

#include <map>

#include "ir/aten.h"
#include "ir/builder.h"

namespace ortbridge {

// Where a symbol can be read: an integer, or a size or stride of a tensor, that is linear in it.
struct SymbolSource {
  enum class Part { integer, size, stride };
  std::string symbol;
  int value = 0;
  Part part = Part::integer;
  int axis = 0;
  // That number is scale * symbol + shift.
  int64_t scale = 1;
  int64_t shift = 0;
};

// The sources that one value offers.
std::vector<SymbolSource> symbol_sources(const aten::Graph& graph, int value);
// The symbols that it takes to pass the value to ONNX Runtime.
void collect_symbols(const aten::Variable& value, std::vector<std::string>& names);
// The tensors among the node's arguments.
std::vector<int> tensor_arguments(const aten::Node& node);
// The symbols in the node's arguments, and in the sizes of its tensors and results.
std::vector<std::string> symbols_of(const aten::Graph& graph, const aten::Node& node);

// Whether the one node of `graph` has a lowering, if its symbols are given.
bool can_lower(const aten::Graph& graph, const Target& target);

class Lowerer {
 public:
  // Each node has its own index as its position, unless one is given for all.
  explicit Lowerer(const aten::Graph& source, std::optional<int> position = {});

  // The first source of the symbol in the graph, or null.
  const SymbolSource* source_of(const std::string& symbol) const;
  // Whether the node's results bring a new symbol.
  bool defines_symbol(int node) const;

  // Lowers node `index`. `values` holds the lowered tensors by their index in the source graph,
  // and gains the node's results.
  void lower(Builder& b, int index, Values& values) const;
  // Why the node cannot be lowered, as the rest of the sentence "aten.x ...". Empty if it can be.
  std::string refusal(int index, const Target& target) const;

 private:
  // Whether the work is ours, or that of PyTorch's kernel in a node of a graph on a GPU.
  enum class By { us, torch };
  void lower(Builder& b, int index, Values& values, By by) const;
  std::string try_lowering(int index, const Target& target, By by) const;
  void bind_symbols(Builder& b, int result, Value lowered) const;

  const aten::Graph& source_;
  std::optional<int> position_;
  std::map<std::string, SymbolSource> sources_;
  mutable Values trial_values_;
};

}  // namespace ortbridge
