// Runs a session of our CUDA operators on PyTorch's stream and memory. All of this needs the GIL.
#pragma once

#include "bindings/handoff/spent_arguments.h"
#include "ort_ops/cuda/torch_api.h"
#include "runtime/session.h"

namespace ortbridge::runtime {

// The functions that turn a tensor into a capsule with a new handle, and a list of such capsules
// into tensors.
void set_handle_converters(PyObject* to_handle, PyObject* to_tensor);
cuda::torch::Handle handle_of(PyObject* tensor);
PyRef tensor_of(cuda::torch::Handle handle);

// Returns when the work is queued. `tensors` is the device to PyTorch, and `place` to ONNX Runtime.
// Each of `spent` is dropped on the way.
void run_on_gpu(const Session& session, const OrtValues& inputs, OrtValues& outputs,
                DLDevice tensors, DLDevice place, std::vector<Spent> spent);

// Waits for PyTorch's current stream.
void wait_for_gpu(DLDevice device);

}  // namespace ortbridge::runtime
