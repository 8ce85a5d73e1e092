#include "runtime/session.h"

#include <algorithm>
#include <utility>

#include "ort_ops/core/library.h"
#include "ort_ops/core/team.h"
#include "ort_ops/cuda/run.h"
#include "runtime/arena.h"
#include "runtime/interrupt.h"
#include "runtime/providers.h"

namespace ortbridge::runtime {
namespace {

std::vector<std::string> optional_providers(const SessionSettings& settings) {
  std::vector<std::string> names;
  for (const auto& [name, entries] : settings.providers) {
    if (name != "CPUExecutionProvider" && !settings.cuda_operators) names.push_back(name);
  }
  return names;
}

std::vector<std::string> without_nodes(std::vector<std::string> providers,
                                       const OrtSession* session) {
  if (providers.empty()) return providers;
  const OrtEpAssignedSubgraph* const* parts = nullptr;
  size_t count = 0;
  check(api().Session_GetEpGraphAssignmentInfo(session, &parts, &count));
  for (const OrtEpAssignedSubgraph* part : std::span(parts, count)) {
    const char* name = nullptr;
    check(api().EpAssignedSubgraph_GetEpName(part, &name));
    std::erase(providers, name);
  }
  return providers;
}

Owned<OrtSessionOptions> options_for(const SessionSettings& settings, OrtValues& weights) {
  const OrtApi& ort = api();
  auto owner = create(ort.CreateSessionOptions, ort.ReleaseSessionOptions);
  OrtSessionOptions* options = owner.get();
  check(ort.DisablePerSessionThreads(options));
  // A memory pattern is kept for each set of input shapes, so memory would grow without end.
  check(ort.DisableMemPattern(options));
  // Each failure becomes an exception, and need not be printed too.
  check(ort.SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
  check(ort.SetSessionGraphOptimizationLevel(
      options, static_cast<GraphOptimizationLevel>(settings.optimizer_level)));
  if (!settings.profile_prefix.empty()) {
    check(ort.EnableProfiling(options, settings.profile_prefix.c_str()));
  }
  Entries config = settings.config;
  // The allocator of a GPU may be PyTorch's, which is safe only for work on its current stream.
  const bool own_streams = std::ranges::any_of(settings.providers, [](const auto& provider) {
    return provider.first == "CUDAExecutionProvider" || provider.first.starts_with("Tensorrt");
  });
  config.emplace("session.use_env_allocators", own_streams ? "0" : "1");
  if (settings.cuda_operators) config["session.use_env_allocators"] = "1";
  if (!optional_providers(settings).empty())
    config["session.record_ep_graph_assignment_info"] = "1";
  for (const std::string& name : settings.disabled_optimizers) {
    std::string& names = config["optimization.disable_specified_optimizers"];
    names += (names.empty() ? "" : ";") + name;
  }
  for (const auto& [key, value] : config) {
    check(ort.AddSessionConfigEntry(options, key.c_str(), value.c_str()));
  }
  for (size_t i = 0; i < weights.size(); ++i) {
    const char* name = settings.weights[i].first.c_str();
    weights.set(i, settings.weights[i].second);
    // The first gives the graph a value in place of a file; the second keeps it from being copied.
    check(ort.AddExternalInitializers(options, &name, weights.data() + i, 1));
    check(ort.AddInitializer(options, name, weights.data()[i]));
  }
  for (const auto& [name, entries] : settings.providers) append_provider(options, name, entries);
  check(
      settings.cuda_operators
          ? ort.AddCustomOpDomain(options, cuda::operator_domain(ort, settings.providers[0].first))
          : RegisterCustomOps(options, &api_base()));
  return owner;
}

// A custom operator under com.microsoft makes ONNX Runtime assume version 1000 of that domain for
// a model that states none, and then it cannot find the operators that its own fusions insert. So
// the collectives are added only for a model that misses them, and the fusions are dropped only if
// that model states no version. No error code tells of a missing operator, so
// tests/runtime/test_engine_messages.py pins the text.
template <class Load>
Owned<OrtSession> open(const SessionSettings& settings, OrtValues& weights, const Load& load) {
  const auto options = options_for(settings, weights);
  for (int attempt = 0;; ++attempt) {
    try {
      return load(options.get());
    } catch (const OrtError& error) {
      const std::string_view message = error.what();
      if (attempt == 2 || message.find("com.microsoft:") == std::string_view::npos) throw;
    }
    check(attempt == 0 ? api().AddCustomOpDomain(options.get(), ort_ops::contrib_collectives(api()))
                       : api().SetSessionGraphOptimizationLevel(options.get(), ORT_DISABLE_ALL));
  }
}

// Calls a function whose last two parameters are an allocator and the string that it makes.
template <class Get, class... Arguments>
std::string allocated_text(Get get, Arguments... arguments) {
  OrtAllocator* allocator = default_allocator();
  char* text = nullptr;
  check(get(arguments..., allocator, &text));
  std::string result = text;
  allocator->Free(allocator, text);
  return result;
}

std::vector<Port> ports(const OrtSession* session, decltype(OrtApi::SessionGetInputCount) count_of,
                        decltype(OrtApi::SessionGetInputName) name_of,
                        decltype(OrtApi::SessionGetInputTypeInfo) type_of) {
  size_t count = 0;
  check(count_of(session, &count));
  std::vector<Port> result;
  for (size_t i = 0; i < count; ++i) {
    result.emplace_back(allocated_text(name_of, session, i),
                        create(type_of, api().ReleaseTypeInfo, session, i).get());
  }
  return result;
}

const OrtRunOptions* without_waiting() {
  static const OrtRunOptions* const options = [] {
    auto made = create(api().CreateRunOptions, api().ReleaseRunOptions);
    check(api().RunOptionsSetRunLogSeverityLevel(made.get(), ORT_LOGGING_LEVEL_FATAL));
    check(api().AddRunConfigEntry(made.get(), "disable_synchronize_execution_providers", "1"));
    return made.release();
  }();
  return options;
}

// A plain run would copy the outputs that it allocates to the host.
void run_on_device(OrtSession* session, std::span<const Port> on_host, const OrtRunOptions* options,
                   std::span<const char* const> input_names, const OrtValues& inputs,
                   std::span<const char* const> output_names, OrtValues& outputs, DLDevice device) {
  const OrtApi& ort = api();
  const auto binding = create(ort.CreateIoBinding, ort.ReleaseIoBinding, session);
  for (size_t i = 0; i < inputs.size(); ++i) {
    check(ort.BindInput(binding.get(), input_names[i], inputs.data()[i]));
  }
  for (size_t i = 0; i < outputs.size(); ++i) {
    const bool is_other = std::ranges::count(on_host, output_names[i], &Port::name) != 0;
    check(outputs.data()[i] != nullptr
              ? ort.BindOutput(binding.get(), output_names[i], outputs.data()[i])
              : ort.BindOutputToDevice(binding.get(), output_names[i],
                                       memory_info(is_other ? kHost : device)));
  }
  check(ort.RunWithBinding(session, options, binding.get()));
  OrtAllocator* allocator = default_allocator();
  OrtValue** results = nullptr;
  size_t count = 0;
  check(ort.GetBoundOutputValues(binding.get(), allocator, &results, &count));
  for (size_t i = 0; i < count; ++i) ort.ReleaseValue(std::exchange(outputs.data()[i], results[i]));
  allocator->Free(allocator, static_cast<void*>(results));
}

}  // namespace

Session::Session(std::string_view model_bytes, const SessionSettings& settings)
    : weights_(settings.weights.size()), waits_(!settings.cuda_operators) {
  session_ = open(settings, weights_, [&](const OrtSessionOptions* options) {
    return create(api().CreateSessionFromArray, api().ReleaseSession, environment(),
                  model_bytes.data(), model_bytes.size(), options);
  });
  describe(settings);
}

Session::Session(const ModelPath& model, const SessionSettings& settings)
    : weights_(settings.weights.size()), waits_(!settings.cuda_operators) {
  session_ = open(settings, weights_, [&](const OrtSessionOptions* options) {
    return create(api().CreateSession, api().ReleaseSession, environment(), model.path.c_str(),
                  options);
  });
  describe(settings);
}

Session::~Session() {
  // A provider may have threads, which a forked child would wait for in vain.
  if (fork_depth_ != fork_depth()) session_.get_deleter() = [](OrtSession*) {};
  session_.reset();
  arena::trim();
}

void Session::describe(const SessionSettings& settings) {
  idle_providers_ = without_nodes(optional_providers(settings), session_.get());
  const OrtApi& ort = api();
  inputs_ = ports(session_.get(), ort.SessionGetInputCount, ort.SessionGetInputName,
                  ort.SessionGetInputTypeInfo);
  outputs_ = ports(session_.get(), ort.SessionGetOutputCount, ort.SessionGetOutputName,
                   ort.SessionGetOutputTypeInfo);
  defaulted_inputs_ =
      ports(session_.get(), ort.SessionGetOverridableInitializerCount,
            ort.SessionGetOverridableInitializerName, ort.SessionGetOverridableInitializerTypeInfo);
  for (const Port& port : inputs_) input_names_.push_back(port.name.c_str());
  for (const Port& port : outputs_) output_names_.push_back(port.name.c_str());
  std::ranges::remove_copy_if(outputs_, std::back_inserter(other_outputs_), &Port::is_torch_tensor);
}

Metadata Session::metadata() const {
  const OrtApi& ort = api();
  const auto held = create(ort.SessionGetModelMetadata, ort.ReleaseModelMetadata, session_.get());
  Metadata result{allocated_text(ort.ModelMetadataGetProducerName, held.get()),
                  allocated_text(ort.ModelMetadataGetGraphName, held.get()),
                  allocated_text(ort.ModelMetadataGetDomain, held.get()),
                  allocated_text(ort.ModelMetadataGetDescription, held.get()),
                  allocated_text(ort.ModelMetadataGetGraphDescription, held.get())};
  check(ort.ModelMetadataGetVersion(held.get(), &result.version));
  OrtAllocator* allocator = default_allocator();
  char** keys = nullptr;
  int64_t count = 0;
  check(ort.ModelMetadataGetCustomMetadataMapKeys(held.get(), allocator, &keys, &count));
  const auto look_up = [&](const char* key, OrtAllocator* from, char** text) {
    return ort.ModelMetadataLookupCustomMetadataMap(held.get(), from, key, text);
  };
  for (char* key : std::span(keys, count)) {
    result.custom[key] = allocated_text(look_up, key);
    allocator->Free(allocator, key);
  }
  if (keys != nullptr) allocator->Free(allocator, static_cast<void*>(keys));
  return result;
}

void Session::run(const OrtValues& inputs, OrtValues& outputs, DLDevice device) const {
  run(input_names_, inputs, output_names_, outputs, device);
}

void Session::run(std::span<const char* const> input_names, const OrtValues& inputs,
                  std::span<const char* const> output_names, OrtValues& outputs,
                  DLDevice device) const {
  if (input_names.size() != inputs.size() || output_names.size() != outputs.size()) {
    throw std::logic_error("ortbridge: a run needs one value for each input and output");
  }
  if (device.device_type != kDLCPU) {
    run_on_device(session_.get(), other_outputs_, waits_ ? interruptible_run() : without_waiting(),
                  input_names, inputs, output_names, outputs, device);
    return;
  }
  OrtStatus* status = nullptr;
  const OrtRunOptions* options = interruptible_run();
  const auto run = [&] {
    status = api().Run(session_.get(), options, input_names.data(), inputs.data(), inputs.size(),
                       output_names.data(), outputs.size(), outputs.data());
  };
  // Over a stand-in for a GPU, nodes call PyTorch's own kernels, which wait for all of its threads.
  waits_ ? void(shares_work_ = ort_ops::run_with_team(shares_work_, run)) : run();
  check(status);
}

std::string Session::end_profiling() {
  return allocated_text(api().SessionEndProfiling, session_.get());
}

}  // namespace ortbridge::runtime
