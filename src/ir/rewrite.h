// Replaces nodes one by one.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge {

// Gives one value for each of the node's outputs, or none to decline.
using Replacement = std::function<Values(Builder&, Node&)>;

// Visits each node, or each named `op`, from the inputs towards the outputs. Gives whether anything
// changed.
bool rewrite_nodes(Graph& graph, const Replacement& replacement);
bool rewrite_nodes(Graph& graph, OpName op, const Replacement& replacement);

}  // namespace ortbridge
