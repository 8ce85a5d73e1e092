// What the hand-off needs of Python's C API. All of it is in the stable ABI of Python 3.12.
#pragma once

#include <Python.h>

#include <exception>
#include <memory>
#include <string>
#include <vector>

namespace ortbridge::runtime {

struct Decref {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using PyRef = std::unique_ptr<PyObject, Decref>;

// Thrown when Python's error indicator is already set.
struct PythonError : std::exception {};

// Takes a new reference from Python's C API, or throws its error.
inline PyRef owned(PyObject* object) {
  if (object == nullptr) throw PythonError();
  return PyRef(object);
}

inline PyRef call_with(PyObject* function, PyObject* argument) {
  return owned(PyObject_Vectorcall(function, &argument, 1, nullptr));
}

// Those of a list or a tuple, borrowed.
inline std::vector<PyObject*> items_of(PyObject* sequence) {
  const auto item = PyList_Check(sequence) ? PyList_GetItem : PyTuple_GetItem;
  std::vector<PyObject*> items(Py_SIZE(sequence));
  for (size_t i = 0; i < items.size(); ++i) items[i] = item(sequence, static_cast<Py_ssize_t>(i));
  return items;
}

// That of the object's class, such as "list" or "numpy.ndarray".
inline std::string type_name(PyObject* object) {
  const auto text_of = [&](const char* attribute) -> std::string {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    const PyRef text = owned(PyObject_Str(owned(PyObject_GetAttrString(type, attribute)).get()));
    const char* bytes = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
    if (bytes == nullptr) throw PythonError();
    return bytes;
  };
  const bool is_of_python = (PyType_GetFlags(Py_TYPE(object)) & Py_TPFLAGS_HEAPTYPE) != 0;
  const std::string module = is_of_python ? "builtins" : text_of("__module__");
  return (module == "builtins" ? "" : module + ".") + text_of("__name__");
}

}  // namespace ortbridge::runtime
