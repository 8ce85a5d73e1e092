#include "bindings/handoff/snapshot.h"

#include <algorithm>

namespace ortbridge::runtime {
namespace {

// No two states of any dicts have the same. 0 where Python does not count them.
uint64_t version_of_dict([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

// A change to a class, or to one of its bases, takes its tag away, and a lookup gives it a new one.
uint64_t tag_of(PyTypeObject* type) {
  if (type->tp_version_tag == 0) PyObject_HasAttrString(reinterpret_cast<PyObject*>(type), "_");
  if (type->tp_version_tag == 0) throw std::invalid_argument("a class has no version");
  return type->tp_version_tag;
}

std::vector<const PyObject*> members_of(PyObject* container) {
  if (!PyDict_Check(container)) {
    PyObject** items = PySequence_Fast_ITEMS(container);
    return {items, items + PySequence_Fast_GET_SIZE(container)};
  }
  std::vector<const PyObject*> members;
  PyObject *key = nullptr, *value = nullptr;
  for (Py_ssize_t next = 0; PyDict_Next(container, &next, &key, &value) != 0;) {
    members.insert(members.end(), {key, value});
  }
  return members;
}

Py_ssize_t length_of(PyObject* container) {
  return PyDict_Check(container) ? PyDict_Size(container) : PySequence_Fast_GET_SIZE(container);
}

// The address of a result that its owner keeps alive. Null after an error.
const void* borrowed(PyObject* result) {
  if (result == nullptr) PyErr_Clear();
  Py_XDECREF(result);
  return result;
}

// A tensor's first word leads to its sizes and flags. If it did not, this would do no harm.
void prefetch_behind(PyObject* tensor) {
  const char* inner = *reinterpret_cast<const char* const*>(tensor + 1);
  for (int line = 0; line < 4; ++line) __builtin_prefetch(inner + 64 * line);
}

}  // namespace

size_t Snapshot::note(PyObject* object) {
  const size_t place = steps_.size();
  PyTypeObject* type = Py_TYPE(object);
  if (PyDict_CheckExact(object) || PyODict_CheckExact(object)) {
    steps_.push_back({object, type, version_of_dict(object), Kind::dict});
    return place;
  }
  const bool is_sequence = PyList_Check(object) || PyTuple_Check(object);
  steps_.push_back({object, type, tag_of(type), is_sequence ? Kind::sequence : Kind::object});
  if (PyType_Check(object)) {
    steps_.push_back({object, type, tag_of(reinterpret_cast<PyTypeObject*>(object)), Kind::type});
  }
  return place;
}

Snapshot::Contents& Snapshot::contents_of(size_t place) {
  Step& step = steps_.at(place);
  if (step.kind != Kind::dict && step.kind != Kind::sequence) {
    throw std::invalid_argument("it is no plain dict, list or tuple");
  }
  if (step.contents == 0) {
    step.contents = contents_.size();
    contents_.emplace_back();
  }
  return contents_[step.contents];
}

void Snapshot::note_entry(size_t place, PyObject* key) {
  if (steps_.at(place).kind != Kind::dict) throw std::invalid_argument("it is no plain dict");
  contents_of(place).entries.emplace_back(Py_NewRef(key),
                                          PyDict_GetItem(steps_[place].object, key));
}

void Snapshot::note_length(size_t place) {
  Contents& contents = contents_of(place);
  contents.length = length_of(steps_[place].object);
}

void Snapshot::note_all_members(size_t place) {
  note_length(place);
  contents_of(place).members = members_of(steps_[place].object);
}

void Snapshot::note_attribute(PyObject* object, PyObject* name) {
  steps_.push_back({object, borrowed(PyObject_GetAttr(object, name)), 0, Kind::attribute,
                    static_cast<uint32_t>(contents_.size())});
  contents_.emplace_back().entries.emplace_back(Py_NewRef(name), nullptr);
}

void Snapshot::note_instance_dict(PyObject* object) {
  steps_.push_back(
      {object, borrowed(PyObject_GenericGetDict(object, nullptr)), 0, Kind::instance_dict});
}

void Snapshot::note_tensors(PyObject* tensors, PyObject* check) {
  if (!PyList_Check(tensors)) throw std::invalid_argument("the tensors must be a list");
  PyObject** items = PySequence_Fast_ITEMS(tensors);
  tensors_.assign(items, items + PyList_GET_SIZE(tensors));
  check_tensors_ = PyRef(Py_NewRef(check));
}

bool Snapshot::has_contents(const Step& step) const {
  const auto& [length, members, entries] = contents_[step.contents];
  return (length < 0 || length == length_of(step.object)) &&
         (members.empty() || members == members_of(step.object)) &&
         std::ranges::all_of(entries, [&](const auto& entry) {
           return PyDict_GetItem(step.object, entry.first.get()) == entry.second;
         });
}

bool Snapshot::passes(Step& step) {
  PyObject* object = step.object;
  switch (step.kind) {
    case Kind::object:
    case Kind::sequence:
      return Py_TYPE(object) == step.expected && Py_TYPE(object)->tp_version_tag == step.version &&
             (step.contents == 0 || has_contents(step));
    case Kind::type:
      return reinterpret_cast<PyTypeObject*>(object)->tp_version_tag == step.version;
    case Kind::dict:
      if (Py_TYPE(object) != step.expected) return false;
      if (step.version != 0 && version_of_dict(object) == step.version) return true;
      if (!has_contents(step)) return false;
      step.version = version_of_dict(object);
      return true;
    case Kind::attribute:
      return borrowed(PyObject_GetAttr(object, contents_[step.contents].entries[0].first.get())) ==
             step.expected;
    case Kind::instance_dict:
      return borrowed(PyObject_GenericGetDict(object, nullptr)) == step.expected;
  }
  return false;
}

bool Snapshot::holds() {
  // A model's run has driven all of these out of the cache.
  constexpr size_t kAhead = 24;
  for (size_t i = 0; i < steps_.size(); ++i) {
    const auto* ahead =
        reinterpret_cast<const char*>(steps_[std::min(i + kAhead, steps_.size() - 1)].object);
    __builtin_prefetch(ahead - 24);
    __builtin_prefetch(ahead + 24);
    if (!passes(steps_[i])) return false;
  }
  if (tensors_.empty()) return true;
  for (PyObject* tensor : tensors_) prefetch_behind(tensor);
  return owned(PyObject_Vectorcall(check_tensors_.get(), tensors_.data(), tensors_.size(), nullptr))
             .get() == Py_True;
}

}  // namespace ortbridge::runtime
