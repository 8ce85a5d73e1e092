// The order in which nodes run.
#pragma once

#include "ir/graph.h"

namespace ortbridge::plan {

// Orders effects by position, writes after the reads of what they overwrite, and all else as late
// as possible, so that few values are alive at once.
std::vector<Node*> schedule(Graph& graph);

// Makes ONNX Runtime follow `order`, which it otherwise ignores: each fused node gets an output of
// the one before as an input that it does not read.
void enforce(Graph& graph, const std::vector<Node*>& order);

// By the id of each input: how many of our kernels have run when the last that needs its memory
// has.
std::vector<int> last_reads(const Graph& graph, const std::vector<Node*>& order);

// The same on the CPU, where only a kernel with the attribute `progress` says that it has run. This
// sets that for the inputs that are worth freeing early, and gives 0 for the others.
std::vector<int> announce_last_reads(const Graph& graph, const std::vector<Node*>& order);

}  // namespace ortbridge::plan
