#pragma once

#include "ir/graph.h"

namespace ortbridge {

// Puts Cast nodes around each standard operator that ONNX Runtime has no kernel for in its dtype.
// Throws Unsupported if no dtype that it does have would keep the values.
void widen_dtypes(Graph& graph);

}  // namespace ortbridge
