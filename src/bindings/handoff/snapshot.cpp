#include "bindings/handoff/snapshot.h"

#include <algorithm>
#include <cstring>

namespace ortbridge::runtime {
namespace {

// No two states of any dicts have the same. 0 where Python does not count them, or hides the count.
uint64_t version_of_dict([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000 && !defined(Py_LIMITED_API)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

// The stable ABI hides tp_version_tag, which has been a class's 49th word since Python 3.0.
uint32_t raw_tag(const void* type) {
  uint32_t tag = 0;
  std::memcpy(&tag, static_cast<const char*>(type) + 48 * sizeof(void*), sizeof(tag));
  return tag;
}

// Tries it on a class of its own, as a later Python may have moved it.
bool tags_follow_changes() {
  auto* maker = reinterpret_cast<PyObject*>(&PyType_Type);
  const PyRef type = owned(PyObject_CallFunction(maker, "s(){}", "Probe"));
  PyObject_HasAttrString(type.get(), "_");
  const uint32_t first = raw_tag(type.get());
  if (PyObject_SetAttrString(type.get(), "_", Py_None) != 0) throw PythonError();
  const bool is_taken = raw_tag(type.get()) != first;
  PyObject_HasAttrString(type.get(), "_");
  return first != 0 && is_taken && raw_tag(type.get()) > first;
}

// A change to a class, or to one of its bases, takes its tag away, and a lookup gives it a new one.
uint64_t tag_of(PyTypeObject* type) {
  static const bool has_tags = tags_follow_changes();
  if (raw_tag(type) == 0) PyObject_HasAttrString(reinterpret_cast<PyObject*>(type), "_");
  if (!has_tags || raw_tag(type) == 0) throw std::invalid_argument("a class has no version");
  return raw_tag(type);
}

bool is_plain_dict(PyObject* object) {
  static const void* const ordered = [] {
    const PyRef module = owned(PyImport_ImportModule("collections"));
    return owned(PyObject_GetAttrString(module.get(), "OrderedDict")).release();
  }();
  return PyDict_CheckExact(object) || Py_TYPE(object) == ordered;
}

std::vector<PyObject*> members_of(PyObject* container) {
  if (!PyDict_Check(container)) return items_of(container);
  std::vector<PyObject*> members;
  PyObject *key = nullptr, *value = nullptr;
  for (Py_ssize_t next = 0; PyDict_Next(container, &next, &key, &value) != 0;) {
    members.insert(members.end(), {key, value});
  }
  return members;
}

Py_ssize_t length_of(PyObject* container) {
  return PyDict_Check(container) ? PyDict_Size(container) : Py_SIZE(container);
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
  if (is_plain_dict(object)) {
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
  tensors_ = items_of(tensors);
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
      return Py_TYPE(object) == step.expected && raw_tag(step.expected) == step.version &&
             (step.contents == 0 || has_contents(step));
    case Kind::type:
      return raw_tag(object) == step.version;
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
