// The process's one ONNX Runtime: its library, environment, thread pool and allocator.
#pragma once

#include <dlpack/dlpack.h>
#include <onnxruntime_c_api.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace ortbridge::runtime {

// Loads the library and starts a pool of `threads` threads. Later calls change nothing.
// Returns the size of the pool.
int start_engine(const std::string& library_path, int threads);

// These throw until the engine has started.
const OrtApi& api();
const OrtApiBase& api_base();
OrtEnv* environment();
std::vector<std::string> available_providers();
const OrtMemoryInfo* memory_info(DLDevice device);

// Makes PyTorch's allocator for `torch_device` the environment's for the CUDA device `place`.
void share_torch_memory(int place, int torch_device);

// Grows by one in each forked child.
int fork_depth();

class OrtError : public std::runtime_error {
 public:
  OrtError(OrtErrorCode code, const std::string& message) : runtime_error(message), code(code) {}
  OrtErrorCode code;
};

[[noreturn]] void throw_status(OrtStatus* status);
inline void check(OrtStatus* status) {
  if (status != nullptr) [[unlikely]]
    throw_status(status);
}

inline OrtAllocator* default_allocator() {
  OrtAllocator* allocator = nullptr;
  check(api().GetAllocatorWithDefaultOptions(&allocator));
  return allocator;
}

// Owns an object of the C API.
template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// `create(api().CreateX, api().ReleaseX, arguments...)` for a function whose last parameter is X**.
template <class T, class Create, class... Arguments>
Owned<T> create(Create make, void (*release)(T*), Arguments... arguments) {
  T* object = nullptr;
  check(make(arguments..., &object));
  return {object, release};
}

}  // namespace ortbridge::runtime
