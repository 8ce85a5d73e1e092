// Removes the views and symbolic sizes from a graph, as ONNX has neither.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace ortbridge::plan {

// With our kernels: gives each fused node its view table, and each other node dense operands. No
// graph output may be a view.
void fold_views(Graph& graph);
// Other targets: replaces each view by ONNX operators. That may add primitives.
void expand_views(Graph& graph);

// Gives an int64 vector of one element that holds a symbol's value.
using SymbolReader = std::function<Value(const std::string& symbol)>;
// Replaces each "sizes" node by arithmetic on symbols. `read` is asked once for each symbol that
// the graph does not bind itself.
void expand_sizes(Graph& graph, const SymbolReader& read);

}  // namespace ortbridge::plan
