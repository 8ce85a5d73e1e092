#include "runtime/tensor_session.h"

#include <utility>

namespace ortbridge::runtime {
namespace {

[[noreturn, gnu::cold]] void raise(PyObject* type, const std::string& message) {
  PyErr_SetString(type, ("ortbridge: " + message).c_str());
  throw PythonError();
}

template <class Text>
std::string listed(size_t count, const Text& text) {
  std::string result;
  for (size_t i = 0; i < count; ++i) result += (i == 0 ? "" : ", ") + text(i);
  return result;
}

std::string names_of(std::span<const Port> ports) {
  return listed(ports.size(), [&](size_t i) { return "'" + ports[i].name + "'"; });
}

std::string shape_text(std::span<const int64_t> sizes, std::span<const std::string> names = {}) {
  const auto size = [&](size_t d) {
    return sizes[d] >= 0 ? std::to_string(sizes[d]) : names[d].empty() ? "?" : names[d];
  };
  return "[" + listed(sizes.size(), size) + "]";
}

std::string attribute_text(PyObject* object, const char* name) {
  const PyRef text = owned(PyObject_Str(owned(PyObject_GetAttrString(object, name)).get()));
  return PyUnicode_AsUTF8(text.get());
}

void require_tensor_port(const Port& port, const char* role) {
  if (size_of(port.type) != 0) [[likely]]
    return;
  raise(PyExc_TypeError, std::string(role) + " '" + port.name + "' is " + port.description() +
                             ", which no torch tensor can hold. Use onnxruntime.InferenceSession"
                             " for it.");
}

size_t find(const std::unordered_map<std::string_view, size_t>& index, PyObject* name,
            const char* role, std::span<const Port> ports) {
  if (!PyUnicode_Check(name)) {
    raise(PyExc_TypeError,
          std::string("an ") + role + "'s name must be a str, not " + Py_TYPE(name)->tp_name);
  }
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(name, &length);
  if (text == nullptr) throw PythonError();
  const auto found = index.find({text, static_cast<size_t>(length)});
  if (found != index.end()) return found->second;
  raise(PyExc_ValueError, std::string("the model has no ") + role + " '" + text + "'. Its " + role +
                              "s are " + names_of(ports));
}

TensorView view_input(const Port& port, PyObject* tensor) {
  if (!is_tensor(tensor)) {
    raise(PyExc_TypeError,
          "input '" + port.name + "' must be a torch.Tensor, not " + Py_TYPE(tensor)->tp_name);
  }
  try {
    const TensorView view = view_tensor(tensor);
    if (view.device.device_type == kDLCPU || view.device.device_type == kDLCUDA) return view;
  } catch (const std::exception&) {
    PyErr_Clear();
  }
  raise(PyExc_ValueError, "input '" + port.name + "' must be a strided tensor with memory on the " +
                              "cpu or cuda device, but it is a " + Py_TYPE(tensor)->tp_name +
                              " of " + attribute_text(tensor, "dtype") + " with layout " +
                              attribute_text(tensor, "layout") + " on device " +
                              attribute_text(tensor, "device"));
}

void require_match(const Port& port, const TensorView& view, PyObject* tensor) {
  if (view.type != port.type) {
    raise(PyExc_TypeError, "input '" + port.name + "' must have dtype torch." + name_of(port.type) +
                               ", not " + attribute_text(tensor, "dtype"));
  }
  if (!port.sizes) return;
  const std::vector<int64_t>& sizes = *port.sizes;
  bool fits = sizes.size() == view.sizes.size();
  for (size_t d = 0; fits && d < sizes.size(); ++d) {
    fits = sizes[d] < 0 || sizes[d] == view.sizes[d];
  }
  if (fits) return;
  raise(PyExc_ValueError,
        "input '" + port.name + "' must have rank " + std::to_string(sizes.size()) + " and shape " +
            shape_text(sizes, port.size_names) + ", but it has rank " +
            std::to_string(view.sizes.size()) + " and shape " + shape_text(view.sizes));
}

PyRef clone(PyObject* tensor) { return owned(PyObject_CallMethod(tensor, "clone", nullptr)); }

}  // namespace

TensorSession::TensorSession(std::shared_ptr<Session> session, OpenOnCuda open_on_cuda)
    : session_(std::move(session)),
      open_on_cuda_(std::move(open_on_cuda)),
      inputs_(session_->inputs()) {
  inputs_.insert(inputs_.end(), session_->defaulted_inputs().begin(),
                 session_->defaulted_inputs().end());
  for (size_t i = 0; i < inputs_.size(); ++i) input_index_.emplace(inputs_[i].name, i);
  for (const Port& port : session_->outputs()) {
    all_outputs_.push_back(all_outputs_.size());
    first_of_name_.push_back(output_index_.emplace(port.name, all_outputs_.back()).first->second);
    is_input_.push_back(input_index_.contains(port.name));
  }
}

PyRef TensorSession::call(PyObject* positional, PyObject* named) const {
  const std::vector<Port>& required = session_->inputs();
  const auto count = static_cast<size_t>(PyTuple_GET_SIZE(positional));
  if (count > required.size()) {
    raise(PyExc_TypeError, "the model takes " + std::to_string(required.size()) + " inputs (" +
                               names_of(required) + "), but " + std::to_string(count) +
                               " were given");
  }
  Feeds feeds(inputs_.size());
  for (size_t i = 0; i < count; ++i) feeds[i].reset(Py_NewRef(PyTuple_GET_ITEM(positional, i)));
  if (named != nullptr) add_named(named, feeds);
  PyRef results = owned(PyTuple_New(all_outputs_.size()));
  evaluate(feeds, all_outputs_, PySequence_Fast_ITEMS(results.get()));
  return results;
}

PyRef TensorSession::run(PyObject* names, PyObject* feeds) const {
  if (PyUnicode_Check(names)) {
    raise(PyExc_TypeError, "run() takes a list of output names or None, not one str");
  }
  std::vector<size_t> wanted;
  if (names != Py_None) {
    const PyRef tuple = owned(PySequence_Tuple(names));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple.get()); ++i) {
      wanted.push_back(
          find(output_index_, PyTuple_GET_ITEM(tuple.get(), i), "output", session_->outputs()));
    }
  }
  Feeds tensors(inputs_.size());
  if (PyDict_Check(feeds)) {
    add_named(feeds, tensors);
  } else if (PyObject_HasAttrString(feeds, "keys") != 0) {  // A tokenizer's result, for one.
    add_named(owned(PyObject_CallOneArg(reinterpret_cast<PyObject*>(&PyDict_Type), feeds)).get(),
              tensors);
  } else {
    raise(PyExc_TypeError, std::string("run() takes a mapping from input names to tensors, not ") +
                               Py_TYPE(feeds)->tp_name);
  }
  const std::vector<size_t>& chosen = wanted.empty() ? all_outputs_ : wanted;
  PyRef results = owned(PyList_New(chosen.size()));
  evaluate(tensors, chosen, PySequence_Fast_ITEMS(results.get()));
  return results;
}

void TensorSession::add_named(PyObject* named, Feeds& feeds) const {
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(named, &at, &name, &value) != 0;) {
    const size_t i = find(input_index_, name, "input", inputs_);
    if (feeds[i]) raise(PyExc_TypeError, "input '" + inputs_[i].name + "' was given twice");
    feeds[i].reset(Py_NewRef(value));
  }
}

void TensorSession::evaluate(Feeds& feeds, std::span<const size_t> wanted,
                             PyObject** results) const {
  const std::vector<Port>& required = session_->inputs();
  const std::vector<Port>& ports = session_->outputs();
  size_t given = 0;
  for (const PyRef& feed : feeds) given += feed != nullptr;

  std::vector<const char*> names;  // Those of the inputs, then those of the outputs.
  names.reserve(given + wanted.size());
  Values inputs(given);
  DLDevice device = kHost;
  const Port* first_on_cuda = nullptr;
  for (size_t i = 0; i < feeds.size(); ++i) {
    const Port& port = inputs_[i];
    if (!feeds[i] && i >= required.size()) continue;
    require_tensor_port(port, "input");
    if (!feeds[i]) {
      raise(PyExc_TypeError, "input '" + port.name + "' is missing: the model takes " +
                                 std::to_string(required.size()) + " inputs (" +
                                 names_of(required) + "), and " + std::to_string(given) + " came");
    }
    TensorView view = view_input(port, feeds[i].get());
    require_match(port, view, feeds[i].get());
    if (!view.is_dense() || is_lazy(feeds[i].get(), view.type)) {
      feeds[i] = dense_copy(feeds[i].get());
      view = view_tensor(feeds[i].get());
    }
    inputs.set(names.size(), view);
    names.push_back(port.name.c_str());
    if (view.device.device_type == kDLCUDA && first_on_cuda == nullptr) {
      device = view.device;
      first_on_cuda = &port;
    }
  }
  const std::shared_ptr<Session> on_cuda =
      first_on_cuda != nullptr ? open_on_cuda_(device.device_id, first_on_cuda->name) : nullptr;

  // Each name is fetched once. `first_use[output]` is the first result that holds it.
  constexpr size_t kUnused = SIZE_MAX;
  std::vector<size_t> first_use(ports.size(), kUnused);
  for (size_t k = 0; k < wanted.size(); ++k) {
    const size_t output = first_of_name_[wanted[k]];
    require_tensor_port(ports[output], "output");
    if (first_use[output] != kUnused) continue;
    first_use[output] = k;
    names.push_back(ports[output].name.c_str());
  }
  // A model may declare wrong sizes for its outputs, so ONNX Runtime allocates them all.
  Values outputs(names.size() - given);
  {
    const ReleasedGil released;
    const std::span all(names);
    (on_cuda ? on_cuda : session_)
        ->run(all.first(given), inputs, all.subspan(given), outputs, device);
  }

  for (size_t k = 0, fetched = 0; k < wanted.size(); ++k) {
    const size_t output = first_of_name_[wanted[k]];
    if (first_use[output] != k) {
      results[k] = clone(results[first_use[output]]).release();
      continue;
    }
    const TensorView view = outputs.view(fetched);
    PyRef tensor = wrap_tensor(outputs.take(fetched++), view);
    results[k] = (is_input_[output] ? clone(tensor.get()) : std::move(tensor)).release();
  }
}

}  // namespace ortbridge::runtime
