// Checks a graph whose views are not folded yet against the declarations and the IR's own rules.
#pragma once

#include "ir/graph.h"

namespace ortbridge {

// Throws std::logic_error, which names the node and the rule.
void verify(Graph& graph);

}  // namespace ortbridge
