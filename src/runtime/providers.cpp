#include "runtime/providers.h"

#include <algorithm>

namespace ortbridge::runtime {

namespace {

void append_plugin(OrtSessionOptions* options, const ProviderDevice& device, Entries entries) {
  entries.erase("device_type");
  std::vector<const char*> keys, values;
  for (const auto& [key, value] : entries) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  check(api().SessionOptionsAppendExecutionProvider_V2(options, environment(), &device.handle, 1,
                                                       keys.data(), values.data(), keys.size()));
}

}  // namespace

void register_plugin(const std::string& name, const std::string& path) {
  check(api().RegisterExecutionProviderLibrary(environment(), name.c_str(), path.c_str()));
}

std::vector<ProviderDevice> provider_devices() {
  constexpr const char* kTypes[] = {"CPU", "GPU", "NPU"};
  const OrtApi& ort = api();
  const OrtEpDevice* const* handles = nullptr;
  size_t count = 0;
  check(ort.GetEpDevices(environment(), &handles, &count));
  std::vector<ProviderDevice> devices;
  for (const OrtEpDevice* handle : std::span(handles, count)) {
    const OrtHardwareDevice* hardware = ort.EpDevice_Device(handle);
    const auto type = static_cast<size_t>(ort.HardwareDevice_Type(hardware));
    devices.push_back({ort.EpDevice_EpName(handle),
                       type < std::size(kTypes) ? kTypes[type] : "other",
                       ort.HardwareDevice_Vendor(hardware), handle});
  }
  return devices;
}

void append_provider(OrtSessionOptions* options, const std::string& name, const Entries& entries) {
  const std::vector<std::string> present = available_providers();
  if (std::ranges::find(present, name) == present.end()) {
    const auto type = entries.find("device_type");
    for (const ProviderDevice& device : provider_devices()) {
      if (device.provider == name && (type == entries.end() || type->second == device.type)) {
        return append_plugin(options, device, entries);
      }
    }
    std::string list;
    for (const std::string& other : present) list += (list.empty() ? "" : ", ") + other;
    throw std::invalid_argument("ortbridge: this ONNX Runtime has no " + name + ". It has " + list);
  }
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : entries) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  const OrtApi& ort = api();
  const auto append = [&](auto make, auto release, auto update, auto add) {
    const auto own = create(make, release);
    check(update(own.get(), keys.data(), values.data(), keys.size()));
    check(add(options, own.get()));
  };
  if (name == "CUDAExecutionProvider") {
    append(ort.CreateCUDAProviderOptions, ort.ReleaseCUDAProviderOptions,
           ort.UpdateCUDAProviderOptions, ort.SessionOptionsAppendExecutionProvider_CUDA_V2);
  } else if (name == "TensorrtExecutionProvider") {
    append(ort.CreateTensorRTProviderOptions, ort.ReleaseTensorRTProviderOptions,
           ort.UpdateTensorRTProviderOptions,
           ort.SessionOptionsAppendExecutionProvider_TensorRT_V2);
  } else if (name == "DnnlExecutionProvider") {
    append(ort.CreateDnnlProviderOptions, ort.ReleaseDnnlProviderOptions,
           ort.UpdateDnnlProviderOptions, ort.SessionOptionsAppendExecutionProvider_Dnnl);
  } else if (name == "OpenVINOExecutionProvider") {
    check(ort.SessionOptionsAppendExecutionProvider_OpenVINO_V2(options, keys.data(), values.data(),
                                                                keys.size()));
  } else if (name != "CPUExecutionProvider") {
    check(ort.SessionOptionsAppendExecutionProvider(options, name.c_str(), keys.data(),
                                                    values.data(), keys.size()));
  }
}

}  // namespace ortbridge::runtime
