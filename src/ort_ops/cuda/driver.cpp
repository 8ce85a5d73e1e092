// The declarations are those of cuda.h and nvrtc.h, so that building needs neither.
#include "ort_ops/cuda/driver.h"

#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/core/operator.h"
#include "ort_ops/cuda/codegen/source.h"
#include "ort_ops/cuda/shared_library.h"

namespace ortbridge::cuda {
namespace {

constexpr int kMultiprocessors = 16, kMajor = 75, kMinor = 76;

struct Libraries {
  SharedLibrary driver, nvrtc;
  int (*error_text)(int, const char**) = driver["cuGetErrorString"];
  int (*get_device)(int*, int) = driver["cuDeviceGet"];
  int (*get_attribute)(int*, int, int) = driver["cuDeviceGetAttribute"];
  int (*load_module)(void**, const void*) = driver["cuModuleLoadData"];
  int (*get_function)(void**, void*, const char*) = driver["cuModuleGetFunction"];
  int (*launch)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*,
                void**, void**) = driver["cuLaunchKernel"];

  int (*create)(void**, const char*, const char*, int, const char* const*,
                const char* const*) = nvrtc["nvrtcCreateProgram"];
  int (*destroy)(void**) = nvrtc["nvrtcDestroyProgram"];
  int (*compile)(void*, int, const char* const*) = nvrtc["nvrtcCompileProgram"];
  int (*count_targets)(int*) = nvrtc["nvrtcGetNumSupportedArchs"];
  int (*list_targets)(int*) = nvrtc["nvrtcGetSupportedArchs"];
};

const Libraries* libraries = nullptr;

void check(int status) {
  if (status == 0) [[likely]]
    return;
  const char* text = nullptr;
  libraries->error_text(status, &text);
  kernels::fail("CUDA error: ", text != nullptr ? text : "unknown");
}

int attribute_of(int device, int attribute) {
  int handle = 0, value = 0;
  check(libraries->get_device(&handle, device));
  check(libraries->get_attribute(&value, attribute, handle));
  return value;
}

// `part` is CUBIN, PTX or ProgramLog.
std::string result_of(void* program, const std::string& part) {
  int (*get_size)(void*, size_t*) = libraries->nvrtc["nvrtcGet" + part + "Size"];
  int (*get)(void*, char*) = libraries->nvrtc["nvrtcGet" + part];
  size_t size = 0;
  get_size(program, &size);
  std::string result(size, '\0');
  get(program, result.data());
  return result;
}

// Machine code, or for a card that is newer than NVRTC, PTX for the driver to finish.
std::string compile(int device, const std::string& source) {
  const int card = attribute_of(device, kMajor) * 10 + attribute_of(device, kMinor);
  int count = 0;
  libraries->count_targets(&count);
  std::vector<int> targets(count);
  libraries->list_targets(targets.data());
  std::erase_if(targets, [&](int target) { return target > card; });
  kernels::require(!targets.empty(), "PyTorch's NVRTC cannot compile for a GPU of capability ",
                   card / 10, ".", card % 10);
  const int target = std::ranges::max(targets);
  const std::string architecture =
      (target == card ? "-arch=sm_" : "-arch=compute_") + std::to_string(target);
  // Eager rounds each product before it adds.
  const char* options[] = {architecture.c_str(), "-std=c++17", "-default-device", "-fmad=false"};

  void* program = nullptr;
  const std::string text = prelude() + source;
  kernels::require(libraries->create(&program, text.c_str(), "ortbridge.cu", 0, {}, {}) == 0,
                   "NVRTC cannot start");
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, libraries->destroy);
  if (libraries->compile(program, std::size(options), options) != 0) {
    kernels::fail("NVRTC refused a kernel: ", result_of(program, "ProgramLog").c_str(), source);
  }
  return result_of(program, target == card ? "CUBIN" : "PTX");
}

}  // namespace

void load_driver(const std::string& driver_path, const std::string& nvrtc_path) {
  if (libraries != nullptr) return;
  libraries = new Libraries{SharedLibrary(driver_path), SharedLibrary(nvrtc_path)};
}

int multiprocessor_count(int device) { return attribute_of(device, kMultiprocessors); }

Function::Function(int device, const std::string& name, const std::string& source) {
  // A module is never unloaded, as a CUDA graph may hold its kernels.
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::pair<int, std::string>, void*>;
  {
    const std::scoped_lock lock(mutex);
    if (const auto found = loaded.find({device, source}); found != loaded.end()) {
      handle_ = found->second;
      return;
    }
  }
  void* module = nullptr;
  check(libraries->load_module(&module, compile(device, source).c_str()));
  check(libraries->get_function(&handle_, module, name.c_str()));
  const std::scoped_lock lock(mutex);
  loaded[{device, source}] = handle_;
}

void Function::launch(int64_t blocks, int threads, void* stream,
                      std::span<void*> parameters) const {
  if (blocks == 0) return;
  kernels::require(blocks <= INT32_MAX, "a kernel cannot have ", blocks, " blocks");
  check(libraries->launch(handle_, blocks, 1, 1, threads, 1, 1, 0, stream, parameters.data(), {}));
}

}  // namespace ortbridge::cuda
