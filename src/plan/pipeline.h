// The stages that a lowered graph goes through, for a compiled call and for export alike.
#pragma once

#include "ir/window.h"
#include "plan/settings.h"
#include "plan/views.h"

namespace ortbridge::plan {

// The passes up to where the prologue may be split off. With `optimize` off, only what is required.
std::vector<LayerOutcome> optimize_whole(Graph& graph, bool optimize,
                                         const Quantization& quantization = {});
// The remaining passes.
void optimize_part(Graph& graph, bool optimize);

// Makes the outputs distinct, dense results of nodes, as ONNX Runtime leaves any other unwritten.
// Outputs from `first_free` on may have any strides and share buffers. Gives, for each former
// output, a window on one of the new ones.
std::vector<Window> settle_outputs(Graph& graph, size_t first_free);

// Leaves only what ONNX can hold, and gives the order of the nodes. A graph for a GPU keeps its
// "sizes" nodes, as the caller works them out on the host. Regions go through all stages here, by
// `settings` but for their own targets.
std::vector<Node*> finish(Graph& graph, const SymbolReader& read, const Settings& settings);

}  // namespace ortbridge::plan
