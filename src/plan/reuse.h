// A loop that fills a tensor, as in out[i] = x, is traced as a chain of whole new tensors.
#pragma once

#include "ir/graph.h"

namespace ortbridge::plan {

// Has each link of such a chain write into the tensor before it. This comes after all passes, which
// take it that no computed value is overwritten, and right before views are folded.
void reuse_assigned_buffers(Graph& graph);

// Whether `buffer` is the result of an assignment, and so may be a link of such a chain.
bool is_assigned(Value buffer);

}  // namespace ortbridge::plan
