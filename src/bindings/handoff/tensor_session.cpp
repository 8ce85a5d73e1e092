#include "bindings/handoff/tensor_session.h"

#include <utility>

#include "bindings/handoff/python_values.h"

namespace ortbridge::runtime {
namespace {

size_t find(const std::unordered_map<std::string_view, size_t>& index, PyObject* name,
            const char* role, std::span<const Port> ports) {
  if (!PyUnicode_Check(name)) {
    raise(PyExc_TypeError,
          std::string("an ") + role + "'s name must be a str, not " + type_name(name));
  }
  Py_ssize_t length = 0;
  const char* text = PyUnicode_AsUTF8AndSize(name, &length);
  if (text == nullptr) throw PythonError();
  const auto found = index.find({text, static_cast<size_t>(length)});
  if (found != index.end()) return found->second;
  raise(PyExc_ValueError, std::string("the model has no ") + role + " '" + text + "'. Its " + role +
                              "s are " + names_of(ports));
}

PyRef clone(PyObject* value) {
  if (is_tensor(value)) return owned(PyObject_CallMethod(value, "clone", nullptr));
  return owned(
      PyObject_CallMethod(owned(PyImport_ImportModule("copy")).get(), "deepcopy", "(O)", value));
}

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
  const auto count = static_cast<size_t>(PyTuple_Size(positional));
  if (count > required.size()) {
    raise(PyExc_TypeError, "the model takes " + std::to_string(required.size()) + " inputs (" +
                               names_of(required) + "), but " + std::to_string(count) +
                               " were given");
  }
  Feeds feeds(inputs_.size());
  for (size_t i = 0; i < count; ++i) feeds[i].reset(Py_NewRef(PyTuple_GetItem(positional, i)));
  if (named != nullptr) add_named(named, feeds);
  return owned(PyList_AsTuple(evaluate(feeds, all_outputs_).get()));
}

PyRef TensorSession::run(PyObject* names, PyObject* feeds) const {
  if (PyUnicode_Check(names)) {
    raise(PyExc_TypeError, "run() takes a list of output names or None, not one str");
  }
  std::vector<size_t> wanted;
  if (names != Py_None) {
    const PyRef tuple = owned(PySequence_Tuple(names));
    for (Py_ssize_t i = 0; i < PyTuple_Size(tuple.get()); ++i) {
      wanted.push_back(
          find(output_index_, PyTuple_GetItem(tuple.get(), i), "output", session_->outputs()));
    }
  }
  Feeds tensors(inputs_.size());
  if (PyDict_Check(feeds)) {
    add_named(feeds, tensors);
  } else if (PyObject_HasAttrString(feeds, "keys") != 0) {  // A tokenizer's result, for one.
    add_named(call_with(reinterpret_cast<PyObject*>(&PyDict_Type), feeds).get(), tensors);
  } else {
    raise(PyExc_TypeError, std::string("run() takes a mapping from input names to tensors, not ") +
                               type_name(feeds));
  }
  return evaluate(tensors, wanted.empty() ? all_outputs_ : wanted);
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

PyRef TensorSession::evaluate(Feeds& feeds, std::span<const size_t> wanted) const {
  const std::vector<Port>& required = session_->inputs();
  const std::vector<Port>& ports = session_->outputs();
  size_t given = 0;
  for (size_t i = 0; i < feeds.size(); ++i) {
    if (feeds[i].get() == Py_None && (inputs_[i].is_optional || i >= required.size()))
      feeds[i].reset();
    given += feeds[i] != nullptr;
  }

  std::vector<const char*> names;  // Those of the inputs, then those of the outputs.
  names.reserve(given + wanted.size());
  OrtValues inputs(given);
  DLDevice device = kHost;
  const Port* first_on_cuda = nullptr;
  for (size_t i = 0; i < feeds.size(); ++i) {
    const Port& port = inputs_[i];
    if (!feeds[i] && (port.is_optional || i >= required.size())) continue;
    if (!feeds[i]) {
      raise(PyExc_TypeError, "input '" + port.name + "' is missing: the model takes " +
                                 std::to_string(required.size()) + " inputs (" +
                                 names_of(required) + "), and " + std::to_string(given) + " came");
    }
    const DLDevice place = read_input(port, feeds[i], inputs, names.size());
    names.push_back(port.name.c_str());
    if (place.device_type == kDLCUDA && first_on_cuda == nullptr) {
      device = place;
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
    if (first_use[output] != kUnused) continue;
    first_use[output] = k;
    names.push_back(ports[output].name.c_str());
  }
  // A model may declare wrong sizes for its outputs, so ONNX Runtime allocates them all.
  OrtValues outputs(names.size() - given);
  {
    const ReleasedGil released;
    const std::span all(names);
    (on_cuda ? on_cuda : session_)
        ->run(all.first(given), inputs, all.subspan(given), outputs, device);
  }

  PyRef results = owned(PyList_New(wanted.size()));
  for (size_t k = 0, fetched = 0; k < wanted.size(); ++k) {
    const size_t output = first_of_name_[wanted[k]];
    if (first_use[output] != k) {
      PyList_SetItem(results.get(), k,
                     clone(PyList_GetItem(results.get(), first_use[output])).release());
      continue;
    }
    PyRef value = take_output(ports[output], outputs, fetched++);
    PyList_SetItem(results.get(), k,
                   (is_input_[output] ? clone(value.get()) : std::move(value)).release());
  }
  return results;
}

}  // namespace ortbridge::runtime
