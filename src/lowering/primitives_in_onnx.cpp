#include "lowering/definition.h"

namespace ortbridge {

void expand_primitives(Graph& graph) {
  for (const Node* node : graph.nodes()) {
    unsupported_if(node->is_primitive(), "a target without our kernels");
  }
}

}  // namespace ortbridge
