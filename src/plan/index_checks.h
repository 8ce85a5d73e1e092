#pragma once

#include "ir/graph.h"

namespace ortbridge::plan {

// Makes a graph of ONNX operators fail on an index that is out of range. The CUDA provider's own
// kernels would read a zero, or skip the write.
void check_indices_on_host(Graph& graph);

}  // namespace ortbridge::plan
