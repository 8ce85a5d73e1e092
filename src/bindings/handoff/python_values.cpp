#include "bindings/handoff/python_values.h"

#include <algorithm>

#include "onnx/protobuf.h"
#include "runtime/session.h"

namespace ortbridge::runtime {
namespace {

constexpr ElementType kString = ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;

template <class Text>
std::string listed(size_t count, const Text& text) {
  std::string result;
  for (size_t i = 0; i < count; ++i) result += (i == 0 ? "" : ", ") + text(i);
  return result;
}

std::string shape_text(std::span<const int64_t> sizes, std::span<const std::string> names = {}) {
  const auto size = [&](size_t d) {
    return sizes[d] >= 0 ? std::to_string(sizes[d]) : names[d].empty() ? "?" : names[d];
  };
  return "[" + listed(sizes.size(), size) + "]";
}

std::string attribute_text(PyObject* object, const char* name) {
  const PyRef text = owned(PyObject_Str(owned(PyObject_GetAttrString(object, name)).get()));
  return PyUnicode_AsUTF8AndSize(text.get(), nullptr);
}

[[noreturn]] void refuse(const Port& port, const char* role) {
  raise(PyExc_TypeError,
        std::string(role) + " '" + port.name + "' is " + port.description() +
            ", which Session cannot pass. Use onnxruntime.InferenceSession for it.");
}

[[noreturn]] void expect(const Port& port, const std::string& wanted, PyObject* object) {
  raise(PyExc_TypeError, "input '" + port.name + "' is " + port.onnx_type() + ", and takes " +
                             wanted + ", not " + type_name(object));
}

PyRef from_module(const char* module, const char* name) {
  return owned(PyObject_GetAttrString(owned(PyImport_ImportModule(module)).get(), name));
}

PyRef call(const PyRef& object, const char* method) {
  return owned(PyObject_CallMethod(object.get(), method, nullptr));
}

PyRef array_of_objects(PyObject* items) {
  return owned(PyObject_CallFunction(from_module("numpy", "asarray").get(), "Os", items, "O"));
}

TensorView view_input(const Port& port, PyObject* tensor) {
  if (!is_tensor(tensor)) {
    raise(PyExc_TypeError,
          "input '" + port.name + "' must be a torch.Tensor, not " + type_name(tensor));
  }
  try {
    const TensorView view = view_tensor(tensor);
    if (view.device.device_type == kDLCPU || view.device.device_type == kDLCUDA) return view;
  } catch (const std::exception&) {
    PyErr_Clear();
  }
  raise(PyExc_ValueError, "input '" + port.name + "' must be a strided tensor with memory on the " +
                              "cpu or cuda device, but it is a " + type_name(tensor) + " of " +
                              attribute_text(tensor, "dtype") + " with layout " +
                              attribute_text(tensor, "layout") + " on device " +
                              attribute_text(tensor, "device"));
}

void require_shape(const Port& port, std::span<const int64_t> given) {
  if (!port.sizes) return;
  const std::vector<int64_t>& sizes = *port.sizes;
  // Many files declare a scalar where their users pass a tensor of one element.
  bool fits = sizes.empty() ? std::ranges::count(given, 1) == std::ssize(given)
                            : sizes.size() == given.size();
  for (size_t d = 0; fits && d < sizes.size(); ++d) fits = sizes[d] < 0 || sizes[d] == given[d];
  if (fits) return;
  raise(PyExc_ValueError, "input '" + port.name + "' must have rank " +
                              std::to_string(sizes.size()) + " and shape " +
                              shape_text(sizes, port.size_names) + ", but it has rank " +
                              std::to_string(given.size()) + " and shape " + shape_text(given));
}

DLDevice read_tensor(const Port& port, PyRef& tensor, OrtValues& values, size_t i) {
  TensorView view = view_input(port, tensor.get());
  if (view.type != port.type) {
    raise(PyExc_TypeError, "input '" + port.name + "' must have dtype torch." + name_of(port.type) +
                               ", not " + attribute_text(tensor.get(), "dtype"));
  }
  require_shape(port, view.sizes);
  if (!view.is_dense() || is_lazy(tensor.get(), view.type)) {
    tensor = dense_copy(tensor.get());
    view = view_tensor(tensor.get());
  }
  values.set(i, view);
  return view.device;
}

void read_strings(const Port& port, PyObject* object, OrtValue** value) {
  const PyRef array = array_of_objects(object);
  const PyRef shape =
      owned(PySequence_List(owned(PyObject_GetAttrString(array.get(), "shape")).get()));
  std::vector<int64_t> sizes;
  for (PyObject* size : items_of(shape.get())) sizes.push_back(PyLong_AsLongLong(size));
  const PyRef items = call(call(array, "ravel"), "tolist");
  check(api().CreateTensorAsOrtValue(default_allocator(), sizes.data(), sizes.size(), kString,
                                     value));
  for (size_t k = 0; PyObject* item : items_of(items.get())) {
    if (!PyUnicode_Check(item) && !PyBytes_Check(item)) expect(port, "strings", item);
    const PyRef bytes =
        owned(PyBytes_Check(item) ? Py_NewRef(item)
                                  : PyUnicode_AsEncodedString(item, "utf-8", "surrogateescape"));
    const auto length = static_cast<size_t>(PyBytes_Size(bytes.get()));
    char* buffer = nullptr;
    check(api().GetResizedStringTensorElementBuffer(*value, k++, length, &buffer));
    std::copy_n(PyBytes_AsString(bytes.get()), length, buffer);
  }
  require_shape(port, sizes);
}

// The C API cannot make one, but a model can.
void make_empty_sequence(ElementType type, OrtValue** value) {
  using onnx::Message;
  const Message dtype = Message().text(1, "dtype").integer(3, type).integer(20, 2);
  const Message node = Message().text(2, "y").text(4, "SequenceEmpty").message(5, dtype);
  const Message graph =
      Message().message(1, node).text(2, "empty").message(12, Message().text(1, "y"));
  const Message model =
      Message().integer(1, 8).message(7, graph).message(8, Message().integer(2, 17));
  OrtValues result(1);
  Session(model.bytes(), {}).run(OrtValues(0), result);
  std::swap(*value, result.data()[0]);
}

// `items` is a list of our own: the items of a sequence, or the keys and the values of a map.
void read_container(const Port& port, const PyRef& items, OrtValue** value) {
  const size_t count = PyList_Size(items.get());
  if (count == 0 && port.parts[0].kind == ONNX_TYPE_TENSOR) {
    return make_empty_sequence(port.parts[0].type, value);
  }
  OrtValues parts(count);
  for (size_t k = 0; k < count; ++k) {
    PyRef item(Py_NewRef(PyList_GetItem(items.get(), k)));
    if (read_input(port.parts[k % port.parts.size()], item, parts, k).device_type != kDLCPU) {
      raise(PyExc_ValueError, "the tensors of input '" + port.name + "' must be on the cpu device");
    }
    PyList_SetItem(items.get(), static_cast<Py_ssize_t>(k), item.release());
  }
  check(api().CreateValue(parts.data(), count, port.kind, value));
}

// A map's keys or values, as the tensor that ONNX Runtime makes the map from.
PyRef column_of(const Port& map, ElementType type, PyRef items) {
  if (type == kString) return items;
  const bool are_integers = type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
  for (PyObject* item : items_of(items.get())) {
    if ((are_integers ? PyIndex_Check(item) : PyNumber_Check(item)) == 0) {
      expect(map, are_integers ? "integers" : "numbers", item);
    }
  }
  const PyRef dtype = from_module("torch", name_of(type).c_str());
  const PyRef named = owned(Py_BuildValue("{sOss}", "dtype", dtype.get(), "device", "cpu"));
  return owned(PyObject_Call(from_module("torch", "tensor").get(),
                             owned(PyTuple_Pack(1, items.get())).get(), named.get()));
}

PyRef take_strings(const OrtValue* value) {
  const auto info = create(api().GetTensorTypeAndShape, api().ReleaseTensorTypeAndShapeInfo, value);
  size_t count = 0, rank = 0;
  check(api().GetTensorShapeElementCount(info.get(), &count));
  check(api().GetDimensionsCount(info.get(), &rank));
  std::vector<int64_t> sizes(rank);
  check(api().GetDimensions(info.get(), sizes.data(), rank));
  const PyRef items = owned(PyList_New(count)), shape = owned(PyList_New(rank));
  for (size_t d = 0; d < rank; ++d) {
    PyList_SetItem(shape.get(), d, owned(PyLong_FromLongLong(sizes[d])).release());
  }
  std::string text;
  for (size_t k = 0; k < count; ++k) {
    size_t length = 0;
    check(api().GetStringTensorElementLength(value, k, &length));
    text.resize(length);
    check(api().GetStringTensorElement(value, length, k, text.data()));
    PyList_SetItem(items.get(), k,
                   owned(PyUnicode_DecodeUTF8(text.data(), length, "surrogateescape")).release());
  }
  return owned(
      PyObject_CallMethod(array_of_objects(items.get()).get(), "reshape", "O", shape.get()));
}

// The items of a sequence, or the keys and the values of a map. They are copies.
PyRef take_parts(const Port& port, const OrtValue* value) {
  size_t count = 0;
  check(api().GetValueCount(value, &count));
  PyRef items = owned(PyList_New(count));
  OrtValues parts(count);
  for (size_t k = 0; k < count; ++k) {
    check(api().GetValue(value, static_cast<int>(k), default_allocator(), parts.data() + k));
    PyList_SetItem(items.get(), k,
                   take_output(port.parts[k % port.parts.size()], parts, k).release());
  }
  return items;
}

PyRef take_map(const Port& port, const OrtValue* value) {
  const PyRef columns = take_parts(port, value);
  const auto column = [&](size_t k) {
    return call(PyRef(Py_NewRef(PyList_GetItem(columns.get(), k))), "tolist");
  };
  const PyRef keys = column(0), values = column(1);
  PyRef map = owned(PyDict_New());
  for (size_t k = 0; k < PyList_Size(keys.get()); ++k) {
    if (PyDict_SetItem(map.get(), PyList_GetItem(keys.get(), k), PyList_GetItem(values.get(), k)) !=
        0)
      throw PythonError();
  }
  return map;
}

}  // namespace

void raise(PyObject* type, const std::string& message) {
  PyErr_SetString(type, ("ortbridge: " + message).c_str());
  throw PythonError();
}

std::string names_of(std::span<const Port> ports) {
  return listed(ports.size(), [&](size_t i) { return "'" + ports[i].name + "'"; });
}

DLDevice read_input(const Port& port, PyRef& object, OrtValues& values, size_t i) {
  if (port.is_torch_tensor()) [[likely]]
    return read_tensor(port, object, values, i);
  PyObject* given = object.get();
  if (port.kind == ONNX_TYPE_TENSOR && port.type == kString) {
    read_strings(port, given, values.data() + i);
    return kHost;
  }
  if (port.kind == ONNX_TYPE_SEQUENCE) {
    if (!PyList_Check(given) && !PyTuple_Check(given)) expect(port, "a list", given);
    object = owned(PySequence_List(given));
  } else if (port.kind == ONNX_TYPE_MAP) {
    if (!PyDict_Check(given)) expect(port, "a dict", given);
    const PyRef keys = column_of(port, port.parts[0].type, owned(PyDict_Keys(given)));
    const PyRef items = column_of(port, port.parts[1].type, owned(PyDict_Values(given)));
    object = owned(Py_BuildValue("[OO]", keys.get(), items.get()));
  } else {
    refuse(port, "input");
  }
  read_container(port, object, values.data() + i);
  return kHost;
}

PyRef take_output(const Port& port, OrtValues& values, size_t i) {
  const OrtValue* value = values.data()[i];
  int present = value != nullptr;
  if (port.is_optional && value != nullptr) check(api().HasValue(value, &present));
  if (present == 0) return PyRef(Py_NewRef(Py_None));
  if (port.is_torch_tensor()) [[likely]] {
    const TensorView view = values.view(i);
    return wrap_tensor(values.take(i), view);
  }
  if (port.kind == ONNX_TYPE_TENSOR && port.type == kString) return take_strings(value);
  if (port.kind == ONNX_TYPE_SEQUENCE) return take_parts(port, value);
  if (port.kind == ONNX_TYPE_MAP) return take_map(port, value);
  refuse(port, "output");
}

}  // namespace ortbridge::runtime
