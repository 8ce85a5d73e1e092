// Drops a call's arguments while it runs, so that a backward pass reuses the memory of saved
// activations. Whoever else holds a tensor, as autograd does under retain_graph, keeps it.
#pragma once

#include <vector>

#include "bindings/handoff/torch_tensor.h"

namespace ortbridge::runtime {

// An argument that the graph has done with after so many of our kernels.
struct Spent {
  int after_nodes;
  size_t bytes;
  // Its reference is replaced by one to None.
  PyObject** argument;
};

// Drops them in batches, as each takes the GIL.
class Dropper {
 public:
  Dropper(std::vector<Spent> spent, size_t batch_bytes);
  // For the thread that has released the GIL.
  void after(int nodes);

 private:
  std::vector<Spent> spent_;
  size_t batch_bytes_;
  size_t due_ = 0, dropped_ = 0, bytes_ = 0;
};

}  // namespace ortbridge::runtime
