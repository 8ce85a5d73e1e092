// Replaces nodes one by one.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge {

// Visits each node named `op`, from the inputs towards the outputs. `replacement` gives one value
// for each output, or none to decline. An empty `op` stands for all nodes. Gives whether anything
// changed.
bool rewrite_nodes(Graph& graph, std::string_view op,
                   const std::function<Values(Builder&, Node&)>& replacement);

}  // namespace ortbridge
