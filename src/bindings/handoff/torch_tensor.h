// Torch tensors, reached through DLPack's C exchange functions. All of this needs the GIL.
#pragma once

#include <functional>

#include "bindings/handoff/python_api.h"
#include "runtime/tensor_view.h"

namespace ortbridge::runtime {

// A RuntimeError, or KeyboardInterrupt if that is why a run ended.
void set_python_error(const std::exception& error);

class ReleasedGil {
 public:
  ReleasedGil();
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;
  ~ReleasedGil();

  // While one lives on this thread: holds the GIL for `work`, which must not throw.
  static void retake_for(const std::function<void()>& work);

 private:
  PyThreadState* state_;
};

// Reads the exchange functions from the class torch.Tensor.
void connect_torch(PyObject* tensor_class);

bool is_tensor(PyObject* object);
// The view points into the tensor. Its `data` includes the storage offset. It is blind to lazy
// negation and conjugation: see is_lazy. Throws for anything but a tensor with strided memory.
TensorView view_tensor(PyObject* tensor);
// Whether the values differ from the memory, by a negative or conjugate bit.
bool is_lazy(PyObject* tensor, ElementType type);
// A contiguous copy whose memory holds the values.
PyRef dense_copy(PyObject* tensor);

// A tensor over `view`, whose storage starts at `view.data` and first element `offset` elements
// later. It keeps `owner` alive, and may drop it on any thread, without the GIL.
PyRef wrap_tensor(std::shared_ptr<void> owner, const TensorView& view, int64_t offset = 0);

// PyTorch's current stream on a CUDA device.
void* current_stream(DLDevice device);

}  // namespace ortbridge::runtime
