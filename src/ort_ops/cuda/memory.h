// ONNX Runtime's tensors on a GPU are PyTorch's tensors: an operator makes each result in PyTorch,
// and offers it to the allocator just before it asks ONNX Runtime for the output. So all graphs and
// eager share one pool, and a result of PyTorch's own kernels is never copied.
#pragma once

#include "ort_ops/cuda/torch_api.h"

namespace ortbridge::cuda {

// Until it is destroyed, the next allocation of this thread takes `tensor`, as `address`.
class Offer {
 public:
  Offer(torch::Handle tensor, void* address);
  Offer(const Offer&) = delete;
  Offer& operator=(const Offer&) = delete;
  ~Offer();

 private:
  friend void* take_offer();
  torch::Handle tensor_;
  void* address_;
};

// Null if there is none.
ORTBRIDGE_EXPORT void* take_offer();
// The offer, or else new memory.
ORTBRIDGE_EXPORT void* allocate(size_t bytes, int device);
// False if the address is none of these.
ORTBRIDGE_EXPORT bool release(void* address) noexcept;
// The handle that holds an allocation, or null. It lasts as long as that.
ORTBRIDGE_EXPORT void* tensor_at(void* address);

}  // namespace ortbridge::cuda
