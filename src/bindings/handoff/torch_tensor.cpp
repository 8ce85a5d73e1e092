#include "bindings/handoff/torch_tensor.h"

#include <unistd.h>

#include <atomic>

#include "ort_ops/core/status.h"

namespace ortbridge::runtime {
namespace {

std::atomic<int> threads_at_work = 0;

// A daemon thread may be inside ONNX Runtime, whose static objects are about to be destroyed.
void let_work_finish() {
  constexpr int kMostMilliseconds = 3000;
  for (int i = 0; i < kMostMilliseconds && threads_at_work > 0; ++i) usleep(1000);
}

struct Torch {
  const DLPackExchangeAPI* exchange = nullptr;
  PyTypeObject* tensor_class = nullptr;
  PyObject* is_neg = nullptr;
  PyObject* is_conj = nullptr;
  bool keeps_offsets = true;
} torch;

struct Wrapped {
  DLManagedTensorVersioned managed;
  std::shared_ptr<void> owner;
};

DLTensor to_dlpack(const TensorView& view) {
  // PyTorch copies the sizes and strides, so they need only outlast the call.
  return {.data = view.data,
          .device = view.device,
          .ndim = static_cast<int32_t>(view.sizes.size()),
          .dtype = dlpack_type(view.type),
          .shape = const_cast<int64_t*>(view.sizes.data()),
          .strides = view.strides.empty() ? nullptr : const_cast<int64_t*>(view.strides.data())};
}

PyRef to_python(DLManagedTensorVersioned* managed) {
  void* tensor = nullptr;
  if (torch.exchange->managed_tensor_to_py_object_no_sync(managed, &tensor) != 0) {
    throw PythonError();
  }
  return PyRef(static_cast<PyObject*>(tensor));
}

bool test(PyObject* method, PyObject* tensor) { return call_with(method, tensor).get() == Py_True; }

// Some releases of PyTorch ignore DLPack's byte offset.
bool probe_offsets() {
  static float memory[2];
  const int64_t one[] = {1};
  const PyRef probe =
      wrap_tensor(nullptr, {memory, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, one, one}, 1);
  return view_tensor(probe.get()).data == memory + 1;
}

}  // namespace

ReleasedGil::ReleasedGil() {
  ++threads_at_work;
  state_ = PyEval_SaveThread();
}

ReleasedGil::~ReleasedGil() {
  --threads_at_work;
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // Python ends a daemon thread that asks for the GIL at exit by unwinding its stack, which would
    // free Python objects without the GIL. Wait here for the process to end.
    while (true) pause();
  }
}

void ReleasedGil::retake_for(const std::function<void()>& work) {
  try {
    const PyGILState_STATE state = PyGILState_Ensure();
    work();
    PyGILState_Release(state);
  } catch (...) {
    // A daemon thread at exit, as in the destructor.
    --threads_at_work;
    while (true) pause();
  }
}

void set_python_error(const std::exception& error) {
  if (PyErr_CheckSignals() != 0) return;
  PyRef special;
  if (const auto* status = dynamic_cast<const OrtError*>(&error);
      status != nullptr && status->code == ort_ops::kBadMatrix) {
    const PyRef linalg(PyImport_ImportModule("torch.linalg"));
    if (linalg) special = PyRef(PyObject_GetAttrString(linalg.get(), "LinAlgError"));
  }
  // The text may quote a model's names, which need not be UTF-8.
  PyErr_Format(special ? special.get() : PyExc_RuntimeError, "%s", error.what());
}

void connect_torch(PyObject* tensor_class) {
  if (torch.exchange != nullptr) return;
  const PyRef capsule = owned(PyObject_GetAttrString(tensor_class, "__dlpack_c_exchange_api__"));
  void* functions = PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api");
  if (functions == nullptr) throw PythonError();
  torch.is_neg = owned(PyObject_GetAttrString(tensor_class, "is_neg")).release();
  torch.is_conj = owned(PyObject_GetAttrString(tensor_class, "is_conj")).release();
  torch.tensor_class = reinterpret_cast<PyTypeObject*>(Py_NewRef(tensor_class));
  torch.exchange = static_cast<const DLPackExchangeAPI*>(functions);
  torch.keeps_offsets = probe_offsets();
  Py_AtExit(let_work_finish);
}

bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, torch.tensor_class) != 0; }

TensorView view_tensor(PyObject* tensor) {
  if (!is_tensor(tensor)) [[unlikely]] {
    PyErr_Format(PyExc_TypeError, "ortbridge: expected a tensor, not %s",
                 type_name(tensor).c_str());
    throw PythonError();
  }
  DLTensor raw;
  if (torch.exchange->dltensor_from_py_object_no_sync(tensor, &raw) != 0) throw PythonError();
  const auto rank = static_cast<size_t>(raw.ndim);
  const TensorView view{static_cast<char*>(raw.data) + raw.byte_offset,
                        element_type(raw.dtype),
                        {raw.shape, rank},
                        {raw.strides, rank},
                        raw.device};
  if (view.data == nullptr && view.numel() != 0) [[unlikely]] {
    throw std::invalid_argument(std::string("ortbridge: this ") + type_name(tensor) +
                                " has no memory of its own to read");
  }
  return view;
}

bool is_lazy(PyObject* tensor, ElementType type) {
  return test(torch.is_neg, tensor) ||
         (dlpack_type(type).code == kDLComplex && test(torch.is_conj, tensor));
}

PyRef dense_copy(PyObject* tensor) {
  PyRef result(Py_NewRef(tensor));
  for (const char* step : {"detach", "resolve_conj", "resolve_neg", "contiguous"}) {
    result = owned(PyObject_CallMethod(result.get(), step, nullptr));
  }
  return result;
}

PyRef wrap_tensor(std::shared_ptr<void> owner, const TensorView& view, int64_t offset) {
  auto* wrapped = new Wrapped{
      {.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, .dl_tensor = to_dlpack(view)},
      std::move(owner)};
  wrapped->managed.manager_ctx = wrapped;
  wrapped->managed.deleter = [](DLManagedTensorVersioned* self) {
    delete static_cast<Wrapped*>(self->manager_ctx);
  };
  DLTensor& raw = wrapped->managed.dl_tensor;
  const size_t skipped = offset * size_of(view.type);
  if (torch.keeps_offsets && raw.strides != nullptr) {
    raw.byte_offset = skipped;
  } else {
    raw.data = static_cast<char*>(raw.data) + skipped;
  }
  return to_python(&wrapped->managed);
}

void* current_stream(DLDevice device) {
  void* stream = nullptr;
  if (torch.exchange->current_work_stream(device.device_type, device.device_id, &stream) != 0) {
    throw PythonError();
  }
  return stream;
}

}  // namespace ortbridge::runtime
