#include "runtime/providers.h"

#include <algorithm>

namespace ortbridge::runtime {

void append_provider(OrtSessionOptions* options, const std::string& name, const Entries& entries) {
  const std::vector<std::string> present = available_providers();
  if (std::ranges::find(present, name) == present.end()) {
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
