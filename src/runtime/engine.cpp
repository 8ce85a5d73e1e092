#include "runtime/engine.h"

#include <dlfcn.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "ort_ops/core/library.h"
#include "ort_ops/cuda/memory.h"
#include "runtime/arena.h"

namespace ortbridge::runtime {
namespace {

using ort_ops::kApiVersion;

// Nothing here is ever released: tensors and sessions may outlive static destructors, and a forked
// child would wait for ever on the pool's threads.
struct Engine {
  const OrtApiBase* base = nullptr;
  const OrtApi* api = nullptr;
  OrtEnv* environment = nullptr;
  OrtMemoryInfo* host = nullptr;
  OrtAllocator allocator{};
  int threads = 0;
  int fork_depth = 0;
} engine;

void load_library(const std::string& path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry = handle != nullptr ? dlsym(handle, "OrtGetApiBase") : nullptr;
  if (entry == nullptr) {
    throw std::runtime_error("ortbridge: cannot load ONNX Runtime: " + std::string(dlerror()) +
                             ". Reinstall it with `pip install --force-reinstall onnxruntime`.");
  }
  engine.base = reinterpret_cast<const OrtApiBase* (*)()>(entry)();
  engine.api = engine.base->GetApi(kApiVersion);
  if (engine.api == nullptr) {
    throw std::runtime_error("ortbridge needs ONNX Runtime 1.24 or later, but " + path + " is " +
                             engine.base->GetVersionString() +
                             ". Run `pip install --upgrade onnxruntime`.");
  }
}

void create_environment(int threads) {
  const OrtApi& ort = api();
  const auto pool = create(ort.CreateThreadingOptions, ort.ReleaseThreadingOptions);
  check(ort.SetGlobalIntraOpNumThreads(pool.get(), threads));
  check(ort.SetGlobalInterOpNumThreads(pool.get(), 1));
  // Spinning threads would take the cores from PyTorch whenever it is its turn.
  check(ort.SetGlobalSpinControl(pool.get(), 0));
  check(ort.CreateEnvWithGlobalThreadPools(ORT_LOGGING_LEVEL_ERROR, "ortbridge", pool.get(),
                                           &engine.environment));
  check(ort.DisableTelemetryEvents(engine.environment));
}

void register_arena() {
  check(api().CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &engine.host));
  engine.allocator.version = kApiVersion;
  // ONNX Runtime does not test for null, but it does turn an exception into a failed run.
  engine.allocator.Alloc = [](OrtAllocator*, size_t bytes) {
    void* offered = cuda::take_offer();
    return offered != nullptr ? offered : arena::allocate(bytes);
  };
  engine.allocator.Free = [](OrtAllocator*, void* block) {
    if (!cuda::release(block)) arena::release(block);
  };
  engine.allocator.Info = [](const OrtAllocator*) -> const OrtMemoryInfo* { return engine.host; };
  check(api().RegisterAllocator(engine.environment, &engine.allocator));
}

}  // namespace

int start_engine(const std::string& library_path, int threads) {
  if (engine.threads != 0) return engine.threads;
  load_library(library_path);
  create_environment(threads);
  register_arena();
  ort_ops::set_worker_count(threads);
  pthread_atfork(nullptr, nullptr, [] {
    ++engine.fork_depth;
    ort_ops::set_worker_count(1);  // The pool's threads stay behind in the parent.
  });
  return engine.threads = threads;
}

const OrtApi& api() {
  if (engine.api == nullptr) [[unlikely]]
    throw std::logic_error("ortbridge: the engine has not been started");
  return *engine.api;
}

const OrtApiBase& api_base() {
  api();
  return *engine.base;
}

OrtEnv* environment() {
  api();
  return engine.environment;
}

std::vector<std::string> available_providers() {
  char** names = nullptr;
  int count = 0;
  check(api().GetAvailableProviders(&names, &count));
  std::vector<std::string> result(names, names + count);
  check(api().ReleaseAvailableProviders(names, count));
  return result;
}

const OrtMemoryInfo* memory_info(DLDevice device) {
  if (device.device_type == kDLCPU) return engine.host;
  if (device.device_type != kDLCUDA) {
    throw std::invalid_argument("ortbridge: only CPU and CUDA tensors can cross to ONNX Runtime");
  }
  static std::mutex mutex;
  static auto& by_index = *new std::map<int, OrtMemoryInfo*>;
  const std::scoped_lock lock(mutex);
  OrtMemoryInfo*& info = by_index[device.device_id];
  if (info == nullptr) {
    check(api().CreateMemoryInfo("Cuda", OrtDeviceAllocator, device.device_id, OrtMemTypeDefault,
                                 &info));
  }
  return info;
}

void share_torch_memory(int place, int torch_device) {
  struct Allocator : OrtAllocator {
    const OrtMemoryInfo* info;
    int device;
  };
  static std::mutex mutex;
  static auto& by_place = *new std::map<int, Allocator>;
  const std::scoped_lock lock(mutex);
  const auto [entry, fresh] = by_place.try_emplace(place);
  if (!fresh) return;
  Allocator& allocator = entry->second;
  allocator.info = memory_info({kDLCUDA, place});
  allocator.device = torch_device;
  allocator.version = kApiVersion;
  allocator.Alloc = [](OrtAllocator* self, size_t bytes) {
    return cuda::allocate(bytes, static_cast<Allocator*>(self)->device);
  };
  allocator.Free = [](OrtAllocator*, void* block) { cuda::release(block); };
  allocator.Info = [](const OrtAllocator* self) {
    return static_cast<const Allocator*>(self)->info;
  };
  check(api().RegisterAllocator(environment(), &allocator));
}

int fork_depth() { return engine.fork_depth; }

void throw_status(OrtStatus* status) {
  const Owned<OrtStatus> owner(status, api().ReleaseStatus);
  throw OrtError(api().GetErrorCode(status), api().GetErrorMessage(status));
}

}  // namespace ortbridge::runtime
