// Runs any model on torch tensors, after checking them against what the model declares.
#pragma once

#include <functional>
#include <unordered_map>

#include "bindings/handoff/torch_tensor.h"
#include "runtime/session.h"

namespace ortbridge::runtime {

// All of this needs the GIL, which is released while the model runs.
class TensorSession {
 public:
  // Gives the session for tensors on a CUDA device, or throws. Its argument names the input.
  using OpenOnCuda = std::function<std::shared_ptr<Session>(int device, const std::string& input)>;

  TensorSession(std::shared_ptr<Session> session, OpenOnCuda open_on_cuda);

  // `positional` is a tuple and `named` a dict or null. Returns a tuple of all outputs.
  PyRef call(PyObject* positional, PyObject* named) const;
  // `names` is a sequence of output names, or None for all, and `feeds` a dict. Returns a list.
  PyRef run(PyObject* names, PyObject* feeds) const;

 private:
  // One reference for each of `inputs_`, null where nothing was given.
  using Feeds = std::vector<PyRef>;
  using Index = std::unordered_map<std::string_view, size_t>;

  void add_named(PyObject* named, Feeds& feeds) const;
  PyRef evaluate(Feeds& feeds, std::span<const size_t> wanted) const;

  std::shared_ptr<Session> session_;
  OpenOnCuda open_on_cuda_;
  std::vector<Port> inputs_;  // Those that are required, then those with a default.
  Index input_index_, output_index_;
  std::vector<size_t> all_outputs_;
  // For each output, the first one of its name, and whether it is an input too.
  std::vector<size_t> first_of_name_;
  std::vector<bool> is_input_;
};

}  // namespace ortbridge::runtime
