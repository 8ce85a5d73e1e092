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

// The name of the object's class.
inline std::string type_name(PyObject* object) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  const PyRef name = owned(PyObject_GetAttrString(type, "__name__"));
  const char* text = PyUnicode_AsUTF8AndSize(name.get(), nullptr);
  if (text == nullptr) throw PythonError();
  return text;
}

}  // namespace ortbridge::runtime
