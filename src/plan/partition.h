// Splits a graph between ONNX Runtime and PyTorch, in as few pieces as its dependencies allow.
#pragma once

#include "ir/aten.h"

namespace ortbridge::plan {

// Nodes and values are indices into the ATen graph.
struct Partition {
  std::vector<int> nodes;
  std::vector<int> inputs;
  std::vector<int> outputs;
  size_t first_saved_output = std::numeric_limits<size_t>::max();
};

struct Refusal {
  int node;
  // The rest of the sentence "aten.x ...".
  std::string reason;
  // False where PyTorch is meant to run the node, so that `strict` allows it.
  bool is_fallback = true;
};

struct Plan {
  // In order: a node for PyTorch to run, or a partition.
  std::vector<std::variant<int, Partition>> steps;
  std::vector<Refusal> refusals;
  // The one step is a partition that takes and gives exactly what the graph does.
  bool whole = false;
};

Plan partition(const aten::Graph& graph, const Target& target);

}  // namespace ortbridge::plan
