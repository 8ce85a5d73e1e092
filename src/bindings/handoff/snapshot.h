// Tells quickly that some Python objects are as they were.
//
// It keeps no object alive, so it cannot keep a model. Each object must therefore be noted after
// the one that it was found in: a check reads an object only when all before it hold, and so while
// it lives. Another object at the same address passes only if it passes the same checks.
#pragma once

#include "bindings/handoff/torch_tensor.h"

namespace ortbridge::runtime {

class Snapshot {
 public:
  // Its class, and all attributes of that class. Of a class, its own attributes too. Gives the
  // object's place. Throws std::invalid_argument if the class has changed too often to tell.
  size_t note(PyObject* object);
  // Of a dict: which object it has under the key, if any. Hashing the key must run no Python.
  void note_entry(size_t place, PyObject* key);
  // Of a dict, a list or a tuple.
  void note_length(size_t place);
  void note_all_members(size_t place);
  // Which object an attribute gives. Reading it must run no Python, and make no new object.
  void note_attribute(PyObject* object, PyObject* name);
  void note_instance_dict(PyObject* object);
  // `check` is called last, with all the tensors, and gives True or False.
  void note_tensors(PyObject* tensors, PyObject* check);

  bool holds();

 private:
  enum class Kind : uint8_t { object, type, dict, sequence, attribute, instance_dict };

  struct Step {
    PyObject* object;
    // The object's class, or what is read of it.
    const void* expected;
    uint64_t version;
    Kind kind;
    uint32_t contents = 0;
  };

  struct Contents {
    // -1 for any.
    Py_ssize_t length = -1;
    // In order, and for a dict each key before its value.
    std::vector<PyObject*> members;
    // A key or an attribute's name, and what it gives.
    std::vector<std::pair<PyRef, const PyObject*>> entries;
  };

  bool passes(Step& step);
  bool has_contents(const Step& step) const;
  Contents& contents_of(size_t place);

  std::vector<Step> steps_;
  // The first is empty.
  std::vector<Contents> contents_{1};
  std::vector<PyObject*> tensors_;
  PyRef check_tensors_;
};

}  // namespace ortbridge::runtime
