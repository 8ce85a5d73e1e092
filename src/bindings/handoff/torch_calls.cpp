#include "bindings/handoff/torch_calls.h"

#include <array>

namespace ortbridge::runtime {
namespace {

// What is looked up once is never released, as Python may be gone when statics are destroyed.
PyObject* host_allocator = nullptr;

PyObject* from_torch(const char* name) {
  return owned(PyObject_GetAttrString(owned(PyImport_ImportModule("torch")).get(), name)).release();
}

PyRef tuple_of(Extents numbers) {
  PyRef tuple = owned(PyTuple_New(numbers.size()));
  for (size_t i = 0; i < numbers.size(); ++i) {
    PyTuple_SetItem(tuple.get(), i, owned(PyLong_FromLongLong(numbers[i])).release());
  }
  return tuple;
}

int64_t integer_from(const char* method, PyObject* tensor) {
  return PyLong_AsLongLong(owned(PyObject_CallMethod(tensor, method, nullptr)).get());
}

}  // namespace

void set_host_allocator(PyObject* function) {
  if (host_allocator == nullptr) host_allocator = Py_NewRef(function);
}

PyRef empty_strided(Extents sizes, Extents strides, ElementType type, DLDevice device) {
  // The GIL guards these. A static's own guard could deadlock with it.
  static PyObject* function = nullptr;
  static PyObject* keywords = nullptr;
  static std::array<PyObject*, 32> dtypes{};
  PyObject*& dtype = dtypes.at(type);
  if (dtype == nullptr) dtype = from_torch(name_of(type).c_str());
  const PyRef size_tuple = tuple_of(sizes);
  const PyRef stride_tuple = tuple_of(strides);
  PyObject* arguments[] = {size_tuple.get(), stride_tuple.get(), dtype, nullptr};
  if (device.device_type == kDLCPU) {
    return owned(PyObject_Vectorcall(host_allocator, arguments, 3, nullptr));
  }
  if (function == nullptr) {
    keywords = owned(Py_BuildValue("(ss)", "dtype", "device")).release();
    function = from_torch("empty_strided");
  }
  const PyRef place = owned(PyUnicode_FromFormat("cuda:%d", device.device_id));
  arguments[3] = place.get();
  return owned(PyObject_Vectorcall(function, arguments, 2, keywords));
}

PyRef as_strided(PyObject* tensor, Extents sizes, Extents strides, int64_t offset) {
  return owned(PyObject_CallMethod(tensor, "as_strided", "OOL", tuple_of(sizes).get(),
                                   tuple_of(strides).get(), static_cast<long long>(offset)));
}

int64_t storage_offset(PyObject* tensor) { return integer_from("storage_offset", tensor); }

int64_t item(PyObject* tensor) { return integer_from("item", tensor); }

int64_t version_of(PyObject* tensor) {
  static PyObject* name = nullptr;
  if (name == nullptr) name = owned(PyUnicode_InternFromString("_version")).release();
  const PyRef version(PyObject_GetAttr(tensor, name));
  if (version) return PyLong_AsLongLong(version.get());
  if (PyErr_ExceptionMatches(PyExc_RuntimeError) == 0) throw PythonError();
  PyErr_Clear();
  return -1;
}

PyRef copy_with_strides(PyObject* tensor, Extents sizes, Extents strides) {
  // An axis that repeats its element is written once.
  std::vector<int64_t> distinct(sizes.begin(), sizes.end());
  PyRef source = owned(PyObject_CallMethod(tensor, "detach", nullptr));
  for (int d = 0; d < distinct.size(); ++d) {
    if (strides[d] != 0 || sizes[d] <= 1) continue;
    distinct[d] = 1;
    source = owned(PyObject_CallMethod(source.get(), "narrow", "iii", d, 0, 1));
  }
  const PyRef copy = owned(PyObject_CallMethod(source.get(), "new_empty_strided", "OO",
                                               tuple_of(distinct).get(), tuple_of(strides).get()));
  return owned(PyObject_CallMethod(copy.get(), "copy_", "O", source.get()));
}

PyRef callback(std::function<void()> body) {
  using Body = std::function<void()>;
  static PyMethodDef method{"callback",
                            [](PyObject* self, PyObject*) {
                              (*static_cast<Body*>(PyCapsule_GetPointer(self, nullptr)))();
                              Py_RETURN_NONE;
                            },
                            METH_O, nullptr};
  const PyRef self = owned(PyCapsule_New(new Body(std::move(body)), nullptr, [](PyObject* capsule) {
    delete static_cast<Body*>(PyCapsule_GetPointer(capsule, nullptr));
  }));
  return owned(PyCFunction_New(&method, self.get()));
}

}  // namespace ortbridge::runtime
