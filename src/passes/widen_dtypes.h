#pragma once

#include "ir/graph.h"

namespace ortbridge {

// Puts casts around each standard node whose dtype ONNX Runtime has no kernel for.
void widen_dtypes(Graph& graph);

}  // namespace ortbridge
