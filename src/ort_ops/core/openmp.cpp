#include "ort_ops/core/openmp.h"

#include <dlfcn.h>

namespace ortbridge::ort_ops {

OpenMp OpenMp::of(const char* path) {
  void* handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return {};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    return function != nullptr;
  };
  OpenMp found;
  const bool is_whole = find(found.parallel, "GOMP_parallel") &&
                        find(found.thread_count, "omp_get_num_threads") &&
                        find(found.thread_number, "omp_get_thread_num") &&
                        find(found.pytorch_threads, "_ZN2at15get_num_threadsEv");
  return is_whole ? found : OpenMp();
}

void OpenMp::run(void (*work)(void*, size_t), void* job, size_t count) const {
  // A thread keeps its number from one region to the next, and so the data in its cache.
  auto enter = [&] {
    for (size_t i = thread_number(); i < count; i += thread_count()) work(job, i);
  };
  parallel([](void* call) { (*static_cast<decltype(enter)*>(call))(); }, &enter, 0, 0);
}

}  // namespace ortbridge::ort_ops
