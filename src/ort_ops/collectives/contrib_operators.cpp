// Input 0 and output 0 are the tensors, of any type. The rest are optional: input 1 holds
// AllToAll's split sizes, and input 2 takes output 1, an empty token, of the collective that must
// come first. AllReduce is the exception: as in ONNX Runtime's NCCL build, it takes any number of
// tensors. Its form with a token is OrderedAllReduce.
#include "ort_ops/collectives/contrib_operators.h"

#include <deque>

#include "ort_ops/collectives/collective.h"
#include "ort_ops/core/kernel_context.h"
#include "ort_ops/core/status.h"

namespace ortbridge::collectives {
namespace {

using kernels::Dims;
using ort_ops::as_status;
using ort_ops::check;

struct Instance {
  const OrtApi& api;
  const char* name;
  Collective collective;
  bool variadic;

  std::optional<Operand> input(OrtKernelContext* call, size_t index) const {
    size_t count = 0;
    const OrtValue* value = nullptr;
    check(api, api.KernelContext_GetInputCount(call, &count));
    if (index < count) check(api, api.KernelContext_GetInput(call, index, &value));
    if (value == nullptr) return std::nullopt;
    Operand operand{};
    const int64_t* sizes = nullptr;
    size_t rank = 0;
    check(api, api.GetTensorElementTypeAndShapeDataReference(value, &operand.type, &sizes, &rank));
    operand.shape = Dims(std::span(sizes, rank));
    check(api, api.GetTensorData(value, &operand.data));
    const OrtMemoryInfo* memory = nullptr;
    OrtMemoryInfoDeviceType device{};
    check(api, api.GetTensorMemoryInfo(value, &memory));
    api.MemoryInfoGetDeviceType(memory, &device);
    operand.cuda_device = -1;
    if (device == OrtMemoryInfoDeviceType_GPU) {
      check(api, api.MemoryInfoGetId(memory, &operand.cuda_device));
    }
    return operand;
  }

  void exchange(OrtKernelContext* call, size_t index, std::span<const int64_t> splits) const {
    const std::optional<Operand> tensor = input(call, index);
    kernels::require(tensor.has_value(), "input ", index, " is missing");
    collective.run(*tensor, splits, [&](const Dims& shape) {
      OrtValue* value = nullptr;
      check(api, api.KernelContext_GetOutput(call, index, shape.begin(), shape.size(), &value));
      kernels::require(value != nullptr, "output ", index, " is missing");
      ONNXTensorElementDataType type{};
      const int64_t* sizes = nullptr;
      size_t rank = 0;
      check(api, api.GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
      kernels::require(type == tensor->type, "the output must have the input's element type");
      void* data = nullptr;
      check(api, api.GetTensorMutableData(value, &data));
      return data;
    });
  }

  void run(OrtKernelContext* call) const {
    size_t outputs = 0;
    check(api, api.KernelContext_GetOutputCount(call, &outputs));
    if (variadic) {
      for (size_t index = 0; index < outputs; ++index) exchange(call, index, {});
      return;
    }
    std::span<const int64_t> splits;
    if (const std::optional<Operand> sizes = input(call, 1)) {
      splits = std::span(static_cast<const int64_t*>(sizes->data), sizes->shape.product());
    }
    exchange(call, 0, splits);
    const int64_t empty = 0;
    OrtValue* token = nullptr;
    if (outputs > 1) check(api, api.KernelContext_GetOutput(call, 1, &empty, 1, &token));
  }
};

struct ContribOp : OrtCustomOp {
  Kind kind;
  const char* name;
  const char* provider;
  bool variadic;

  static const ContribOp& of(const OrtCustomOp* op) { return *static_cast<const ContribOp*>(op); }

  ContribOp(Kind kind, const char* name, const char* provider)
      : OrtCustomOp{},
        kind(kind),
        name(name),
        provider(provider),
        variadic(std::string_view(name) == "AllReduce") {
    version = ort_ops::kApiVersion;
    GetName = [](const OrtCustomOp* op) { return of(op).name; };
    GetExecutionProviderType = [](const OrtCustomOp* op) { return of(op).provider; };
    GetInputTypeCount = [](const OrtCustomOp*) { return size_t{3}; };
    GetOutputTypeCount = [](const OrtCustomOp*) { return size_t{2}; };
    GetInputType = GetOutputType = [](const OrtCustomOp*, size_t i) {
      return i == 0 ? ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED : ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
    };
    GetInputCharacteristic = GetOutputCharacteristic = [](const OrtCustomOp*, size_t i) {
      return i == 0 ? INPUT_OUTPUT_REQUIRED : INPUT_OUTPUT_OPTIONAL;
    };
    GetInputMemoryType = [](const OrtCustomOp*, size_t i) {
      return i == 1 ? OrtMemTypeCPUInput : OrtMemTypeDefault;
    };
    if (variadic) {
      GetInputTypeCount = GetOutputTypeCount = [](const OrtCustomOp*) { return size_t{1}; };
      GetInputCharacteristic = GetOutputCharacteristic = [](const OrtCustomOp*, size_t) {
        return INPUT_OUTPUT_VARIADIC;
      };
      GetVariadicInputMinArity = GetVariadicOutputMinArity = GetVariadicInputHomogeneity =
          GetVariadicOutputHomogeneity = [](const OrtCustomOp*) { return 1; };
    }
    CreateKernelV2 = [](const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info,
                        void** instance) {
      return as_status(*api, of(op).name, [&] {
        *instance = new Instance{*api, of(op).name,
                                 Collective(of(op).kind, ort_ops::NodeAttributes(*api, info)),
                                 of(op).variadic};
      });
    };
    KernelComputeV2 = [](void* state, OrtKernelContext* call) {
      const auto& instance = *static_cast<const Instance*>(state);
      return as_status(instance.api, instance.name, [&] { instance.run(call); });
    };
    KernelDestroy = [](void* state) { delete static_cast<Instance*>(state); };
  }
};

}  // namespace

std::vector<const OrtCustomOp*> contrib_operators() {
  static auto& kept = *new std::deque<ContribOp>;
  std::vector<const OrtCustomOp*> result;
  for (const auto& [kind, name] : kNames) {
    for (const char* provider : {"CPUExecutionProvider", "CUDAExecutionProvider"}) {
      result.push_back(&kept.emplace_back(kind, name, provider));
      if (kind == Kind::all_reduce)
        result.push_back(&kept.emplace_back(kind, "OrderedAllReduce", provider));
    }
  }
  return result;
}

}  // namespace ortbridge::collectives
