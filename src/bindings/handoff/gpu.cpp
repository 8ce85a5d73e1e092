#include "bindings/handoff/gpu.h"

#include "ort_ops/cuda/run.h"

namespace ortbridge::runtime {
namespace {

// Never released, as Python may be gone when statics are destroyed.
PyObject* to_handle = nullptr;
PyObject* to_tensor = nullptr;

}  // namespace

void set_handle_converters(PyObject* handle_maker, PyObject* tensor_maker) {
  if (to_handle != nullptr) return;
  to_handle = Py_NewRef(handle_maker);
  to_tensor = Py_NewRef(tensor_maker);
}

cuda::torch::Handle handle_of(PyObject* tensor) {
  const PyRef capsule = call_with(to_handle, tensor);
  return cuda::torch::Handle(PyCapsule_GetPointer(capsule.get(), nullptr));
}

PyRef tensor_of(cuda::torch::Handle handle) {
  const PyRef capsule = owned(PyCapsule_New(handle.release(), nullptr, nullptr));
  const PyRef tensors = owned(PyObject_CallFunction(to_tensor, "([O])", capsule.get()));
  return owned(PySequence_GetItem(tensors.get(), 0));
}

void run_on_gpu(const Session& session, const OrtValues& inputs, OrtValues& outputs,
                DLDevice tensors, DLDevice place, std::vector<Spent> spent) {
  const bool on_card = tensors.device_type == kDLCUDA;
  constexpr size_t kBatchBytes = size_t{16} << 20;
  Dropper dropper(std::move(spent), kBatchBytes);
  const cuda::Run run(on_card ? tensors.device_id : cuda::torch::kHost,
                      on_card ? current_stream(tensors) : nullptr,
                      [&](int nodes) { dropper.after(nodes); });
  try {
    const ReleasedGil released;
    session.run(inputs, outputs, place);
  } catch (const OrtError& error) {
    if (!run.out_of_memory) throw;
    // Programs catch this class to try again with a smaller batch.
    const PyRef torch = owned(PyImport_ImportModule("torch"));
    PyErr_SetString(owned(PyObject_GetAttrString(torch.get(), "OutOfMemoryError")).get(),
                    error.what());
    throw PythonError();
  }
}

void wait_for_gpu(DLDevice device) {
  if (device.device_type != kDLCUDA) return;
  const PyRef cuda = owned(PyImport_ImportModule("torch.cuda"));
  const PyRef stream =
      owned(PyObject_CallMethod(cuda.get(), "current_stream", "i", device.device_id));
  owned(PyObject_CallMethod(stream.get(), "synchronize", nullptr));
}

}  // namespace ortbridge::runtime
