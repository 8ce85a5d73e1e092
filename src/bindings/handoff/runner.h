// Runs a compiled partition on torch tensors.
#pragma once

#include "bindings/handoff/torch_tensor.h"
#include "plan/executable.h"
#include "runtime/fixed_feeds.h"
#include "runtime/session.h"

namespace ortbridge::runtime {

struct RunnerSettings {
  SessionSettings session;
  DLDevice device = kHost;
  // Whether the results must come from PyTorch's allocator, so that they can be resized. Ours is
  // faster, as it keeps its pages.
  bool resizable_results = true;
};

// Several threads may call a runner at once. They hold the GIL, which is released during the run.
class Runner {
 public:
  Runner(plan::Executable executable, const RunnerSettings& settings);

  // Gives a list of the results. The references are the call's own: it may replace one by None.
  PyRef call(std::span<PyObject*> arguments);
  // Null if the graph computes nothing.
  Session* session() { return main_.get(); }

 private:
  struct Buffer;
  struct Prepared;
  class Call;

  struct Inputs {
    Inputs(const plan::Model& model, bool on_host)
        : values(model.feeds.size()), fixed(model, on_host) {}
    OrtValues values;
    FixedFeeds fixed;
  };

  std::shared_ptr<const std::vector<Buffer>> prepared_for(std::span<PyObject*> arguments);
  std::vector<Buffer> prepare(std::span<PyObject*> arguments) const;

  plan::Executable executable_;
  RunnerSettings settings_;
  // Where ONNX Runtime takes the tensors to be.
  DLDevice place_;
  // Whether the main model says when it has done with a parameter.
  bool tells_progress_ = false;
  // The feeds of the main model whose arguments can be dropped during the run.
  std::vector<const plan::Feed*> droppable_;
  // The arguments that the prologue reads.
  std::vector<int> weights_;
  std::unique_ptr<Session> main_;
  // Null while a call has them. They own no memory, and a call uses one again only if its own
  // argument lies at that address, as a weight's mostly does.
  std::unique_ptr<Inputs> last_inputs_;
  // For each fetch, the result that covers it and is its only one or the base of the others, or
  // else -1. Autograd lets the caller write to it, which it would not if that were a view.
  std::vector<int> base_results_;
  // One entry for each set of frozen weights: Dynamo shares a graph among all instances of a class.
  std::vector<std::shared_ptr<Prepared>> prepared_;
};

}  // namespace ortbridge::runtime
