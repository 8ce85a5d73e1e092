// A graph as text, which parses back to the same graph:
//
//   target cpu native
//   symbol s0 >= 2
//   input %x: float32[s0, 3]
//   input %w: float32[3, 4] frozen
//   %0: float32[s0, 4] = ortbridge.Gemm(%x, %w, _) alpha=2
//   %1: float32[s0, 4] = pointwise.add(%0, float32[]{0.5})
//   return %1
//
// `_` is an absent operand, and constants stand where they are used. After its attributes, a node
// may have `effect`, `in_place`, `after(...)`, and regions in braces, each a whole graph: a
// Loop's body, or the two sides of an If. `bind u0 = %3` gives a size that depends on data.
#pragma once

#include "ir/graph.h"

namespace ortbridge {

// A constant of more than `most_elements` is cut short, and the text then does not parse.
std::string to_string(Graph& graph, size_t most_elements = SIZE_MAX);

// Unlike Size::text, it quotes a symbol whose name is no word, as one for a float's result is not.
std::string to_text(const Size& size);

// These throw std::invalid_argument, with the line.
std::unique_ptr<Graph> parse_graph(std::string_view text);
// Nothing is assumed of the symbols.
Size parse_size(std::string_view text);

}  // namespace ortbridge
