// A plugin provider for the CPU that takes each Neg, and doubles the result so that a test can
// tell.
#include <onnxruntime_c_api.h>

#include <span>
#include <string_view>
#include <vector>

namespace {

constexpr const char* kName = "DoublingExecutionProvider";
const OrtApi* api = nullptr;

#define RETURN_IF_FAILED(call) \
  if (OrtStatus* status = (call)) return status

OrtStatus* take_nodes(OrtEp*, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
  size_t count = 0;
  RETURN_IF_FAILED(api->Graph_GetNumNodes(graph, &count));
  std::vector<const OrtNode*> nodes(count);
  RETURN_IF_FAILED(api->Graph_GetNodes(graph, nodes.data(), count));
  for (const OrtNode*& node : nodes) {
    const char* type = nullptr;
    RETURN_IF_FAILED(api->Node_GetOperatorType(node, &type));
    if (std::string_view(type) != "Neg") continue;
    RETURN_IF_FAILED(
        api->GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, &node, 1, nullptr));
  }
  return nullptr;
}

OrtStatus* compute(OrtNodeComputeInfo*, void*, OrtKernelContext* context) {
  const OrtValue* input = nullptr;
  OrtValue* output = nullptr;
  ONNXTensorElementDataType type{};
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  const void* from = nullptr;
  void* to = nullptr;
  RETURN_IF_FAILED(api->KernelContext_GetInput(context, 0, &input));
  RETURN_IF_FAILED(api->GetTensorElementTypeAndShapeDataReference(input, &type, &sizes, &rank));
  RETURN_IF_FAILED(api->KernelContext_GetOutput(context, 0, sizes, rank, &output));
  RETURN_IF_FAILED(api->GetTensorData(input, &from));
  RETURN_IF_FAILED(api->GetTensorMutableData(output, &to));
  int64_t count = 1;
  for (const int64_t size : std::span(sizes, rank)) count *= size;
  for (int64_t i = 0; i < count; ++i)
    static_cast<float*>(to)[i] = -2 * static_cast<const float*>(from)[i];
  return nullptr;
}

OrtNodeComputeInfo kernel{.ort_version_supported = ORT_API_VERSION,
                          .CreateState = [](auto*, auto*, auto**) -> OrtStatus* { return nullptr; },
                          .Compute = compute,
                          .ReleaseState = [](auto*, auto*) {}};

OrtEp provider{.ort_version_supported = ORT_API_VERSION,
               .GetName = [](auto*) noexcept { return kName; },
               .GetCapability = take_nodes,
               .Compile = [](auto*, auto**, auto**, size_t count, OrtNodeComputeInfo** kernels,
                             auto**) noexcept -> OrtStatus* {
                 for (auto& each : std::span(kernels, count)) each = &kernel;
                 return nullptr;
               },
               .ReleaseNodeComputeInfos = [](auto*, auto**, size_t) noexcept {}};

OrtStatus* take_devices(OrtEpFactory* self, const OrtHardwareDevice* const* devices, size_t count,
                        OrtEpDevice** taken, size_t, size_t* taken_count) noexcept {
  *taken_count = 0;
  for (const OrtHardwareDevice* device : std::span(devices, count)) {
    if (api->HardwareDevice_Type(device) != OrtHardwareDeviceType_CPU) continue;
    *taken_count = 1;
    return api->GetEpApi()->CreateEpDevice(self, device, nullptr, nullptr, taken);
  }
  return nullptr;
}

OrtEpFactory factory{
    .ort_version_supported = ORT_API_VERSION,
    .GetName = [](auto*) noexcept { return kName; },
    .GetVendor = [](auto*) noexcept { return "ortbridge"; },
    .GetSupportedDevices = take_devices,
    .CreateEp = [](auto*, auto*, auto*, size_t, auto*, auto*, OrtEp** made) noexcept -> OrtStatus* {
      *made = &provider;
      return nullptr;
    },
    .ReleaseEp = [](auto*, auto*) noexcept {},
    .GetVendorId = [](auto*) noexcept { return 0U; },
    .GetVersion = [](auto*) noexcept { return "1.0.0"; },
    .CreateDataTransfer = [](auto*, OrtDataTransferImpl** made) noexcept -> OrtStatus* {
      *made = nullptr;
      return nullptr;
    },
    .IsStreamAware = [](auto*) noexcept { return false; }};

}  // namespace

extern "C" [[gnu::visibility("default")]] OrtStatus* CreateEpFactories(const char*,
                                                                       const OrtApiBase* base,
                                                                       const OrtLogger*,
                                                                       OrtEpFactory** made, size_t,
                                                                       size_t* count) {
  api = base->GetApi(ORT_API_VERSION);
  *made = &factory;
  *count = 1;
  return nullptr;
}

extern "C" [[gnu::visibility("default")]] OrtStatus* ReleaseEpFactory(OrtEpFactory*) {
  return nullptr;
}
