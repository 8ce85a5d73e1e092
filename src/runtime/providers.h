// ONNX Runtime's several ways of adding an execution provider, behind the names that Python uses.
#pragma once

#include "runtime/session.h"

namespace ortbridge::runtime {

// One device that a provider can run on.
struct ProviderDevice {
  std::string provider;
  std::string type;  // "CPU", "GPU" or "NPU".
  std::string vendor;
  const OrtEpDevice* handle;
};

// Makes the providers in a plugin's library known, for good. One may take `name` for its own.
void register_plugin(const std::string& name, const std::string& path);
// Those of the plugins, and of some built-in providers.
std::vector<ProviderDevice> provider_devices();

// A plugin's provider gets its first device, of the entry `device_type` if there is one.
// Throws, with a list of those present, if the library lacks the provider.
void append_provider(OrtSessionOptions* options, const std::string& name, const Entries& entries);

}  // namespace ortbridge::runtime
