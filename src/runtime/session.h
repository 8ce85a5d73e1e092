// An ONNX Runtime session on the shared engine, with our operators registered.
#pragma once

#include <atomic>
#include <map>
#include <string_view>

#include "runtime/port.h"

namespace ortbridge::runtime {

using Entries = std::map<std::string, std::string>;

struct SessionSettings {
  // Names such as "CUDAExecutionProvider", with their options. The CPU always comes last.
  std::vector<std::pair<std::string, Entries>> providers;
  Entries config;
  int optimizer_level = ORT_ENABLE_ALL;  // 0 is off; 1, 2 and 99 are basic, extended and all.
  std::vector<std::string> disabled_optimizers;
  // The model holds our CUDA operators, and a run does not wait for the device.
  bool cuda_operators = false;
  std::string profile_prefix;  // Profiling is on unless this is empty.
  // Dense tensors that stand for the model's external initializers. They are not copied, and must
  // outlive the session.
  std::vector<std::pair<std::string, TensorView>> weights;
};

// What a model says of itself.
struct Metadata {
  std::string producer_name, graph_name, domain, description, graph_description;
  int64_t version = 0;
  Entries custom;
};

struct ModelPath {
  std::string path;
};

// None of this needs the GIL, and several threads may run a session at once.
class Session {
 public:
  Session(std::string_view model_bytes, const SessionSettings& settings);
  Session(const ModelPath& model, const SessionSettings& settings);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }
  // Inputs for which the model holds a default.
  const std::vector<Port>& defaulted_inputs() const { return defaulted_inputs_; }
  Metadata metadata() const;
  // Those that were asked for and run no node, but for the CPU's.
  const std::vector<std::string>& idle_providers() const { return idle_providers_; }

  // Takes all inputs and outputs, in the model's order. ONNX Runtime writes the outputs that are
  // set, and allocates the others on `device`.
  void run(const OrtValues& inputs, OrtValues& outputs, DLDevice device = kHost) const;
  // The same for chosen inputs and outputs.
  void run(std::span<const char* const> input_names, const OrtValues& inputs,
           std::span<const char* const> output_names, OrtValues& outputs, DLDevice device) const;

  // Stops profiling and returns the path of the JSON file.
  std::string end_profiling();

 private:
  void describe(const SessionSettings& settings);

  OrtValues weights_;
  // Whether the last run had work for more than one thread.
  mutable std::atomic<bool> shares_work_ = true;
  bool waits_;
  Owned<OrtSession> session_{nullptr, nullptr};
  int fork_depth_ = fork_depth();
  std::vector<Port> inputs_, outputs_, defaulted_inputs_;
  std::vector<Port> other_outputs_;  // No torch tensor can hold these.
  std::vector<std::string> idle_providers_;
  std::vector<const char*> input_names_, output_names_;
};

}  // namespace ortbridge::runtime
