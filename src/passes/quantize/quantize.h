// The option `quantize`. It changes a graph's answers, so it is not among the passes of passes.h.
#pragma once

#include <map>

#include "ir/graph.h"

namespace ortbridge {

struct Quantization {
  // "int8", "int4" or "bfloat16". Empty for none.
  std::string format;
  // By the name of each input that is a model's weight: why it must stay as it is, or "".
  std::map<std::string, std::string> weights;
};

// What became of one use of a weight.
struct LayerOutcome {
  // The name of the input.
  std::string weight;
  int64_t elements = 0;
  // Empty if it stays as it is.
  std::string format;
  // Why that is not the format that was asked for.
  std::string reason;
};

// Runs before definitions are expanded.
std::vector<LayerOutcome> quantize(Graph& graph, const Quantization& request);

// In a graph without our kernels: whether the node gives a quantized tensor, which an exported file
// stores in the place of all that it is computed from.
bool gives_stored_weight(const Node& node);

}  // namespace ortbridge
