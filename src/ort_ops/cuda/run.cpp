#include "ort_ops/cuda/run.h"

#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "ort_ops/core/kernel_context.h"
#include "ort_ops/core/status.h"
#include "ort_ops/core/variadic_op.h"
#include "ort_ops/cuda/driver.h"
#include "ort_ops/cuda/operator.h"
#include "schema/cuda_nodes.h"

namespace ortbridge::cuda {
namespace {

thread_local Run* current_run = nullptr;

struct Instance {
  const OrtApi& api;
  const Operator& definition;
  std::unique_ptr<Kernel> kernel;
};

struct CustomOp : ort_ops::VariadicOp {
  const Operator& definition;
  std::string provider;

  static const CustomOp& of(const OrtCustomOp* op) { return *static_cast<const CustomOp*>(op); }

  static OrtStatus* create(const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info,
                           void** instance) {
    const Operator& definition = of(op).definition;
    return ort_ops::as_status(*api, definition.name, [&] {
      *instance =
          new Instance{*api, definition, definition.create(ort_ops::NodeAttributes(*api, info))};
    });
  }

  static OrtStatus* compute(void* state, OrtKernelContext* call) noexcept {
    const auto& instance = *static_cast<const Instance*>(state);
    return ort_ops::as_status(instance.api, instance.definition.name, [&] {
      Run& run = Run::current();
      try {
        Context context(instance.api, call, run);
        instance.kernel->run(context);
      } catch (const torch::OutOfMemory&) {
        run.out_of_memory = true;
        throw;
      }
      run.finish_node();
    });
  }

  CustomOp(const Operator& op, std::string provider)
      : VariadicOp(op.in_place), definition(op), provider(std::move(provider)) {
    GetName = [](const OrtCustomOp* self) { return of(self).definition.name; };
    GetExecutionProviderType = [](const OrtCustomOp* self) { return of(self).provider.c_str(); };
    // The table stands apart from the other inputs, as it stays on the host.
    GetInputTypeCount = [](const OrtCustomOp*) { return size_t{2}; };
    GetInputType = [](const OrtCustomOp*, size_t i) {
      return i == 0 ? ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 : ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    };
    GetInputCharacteristic = [](const OrtCustomOp*, size_t i) {
      return i == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_VARIADIC;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t i) {
      return i == 0 ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
    GetVariadicInputMinArity = [](const OrtCustomOp*) { return 0; };
    CreateKernelV2 = create;
    KernelComputeV2 = compute;
    KernelDestroy = [](void* state) { delete static_cast<Instance*>(state); };
  }
};

}  // namespace

void connect(const std::string& driver_path, const std::string& nvrtc_path,
             const std::string& torch_path) {
  load_driver(driver_path, nvrtc_path);
  torch::load(torch_path);
}

// Sessions point into these until the process ends, so none is ever freed.
OrtCustomOpDomain* operator_domain(const OrtApi& api, const std::string& provider) {
  static std::mutex mutex;
  static auto& domains = *new std::map<std::string, OrtCustomOpDomain*>;
  static auto& ops = *new std::deque<CustomOp>;
  const std::scoped_lock lock(mutex);
  OrtCustomOpDomain*& domain = domains[provider];
  if (domain == nullptr) {
    ort_ops::check(api, api.CreateCustomOpDomain(kCudaDomain, &domain));
    for (const Operator& op : operators()) {
      ort_ops::check(api, api.CustomOpDomain_Add(domain, &ops.emplace_back(op, provider)));
    }
  }
  return domain;
}

Run::Run(int device, void* stream, std::function<void(int)> after_node)
    : device(device),
      stream(stream),
      after_node_(std::move(after_node)),
      outer_(std::exchange(current_run, this)) {}

Run::~Run() { current_run = outer_; }

Run& Run::current() {
  kernels::require(current_run != nullptr, "it runs only in a graph that ortbridge has compiled");
  return *current_run;
}

}  // namespace ortbridge::cuda
