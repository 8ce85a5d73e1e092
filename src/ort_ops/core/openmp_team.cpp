#include "ort_ops/core/openmp_team.h"

#include <dlfcn.h>

namespace ortbridge::ort_ops {
namespace {

// GCC's entry points, which LLVM's and Intel's runtimes have too.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
  int (*thread_count)() = nullptr;
  int (*thread_number)() = nullptr;
};

thread_local OpenMp openmp;

struct Region {
  OpenMp runtime;
  void (*work)(void*, size_t);
  void* job;
  size_t count;

  // A thread keeps its number from one region to the next, and so the data in its cache.
  static void enter(void* self) {
    const auto& [runtime, work, job, count] = *static_cast<Region*>(self);
    for (size_t i = runtime.thread_number(); i < count; i += runtime.thread_count()) work(job, i);
  }
};

// All null if there is none.
OpenMp openmp_of(const char* path) {
  void* handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return {};
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    return function != nullptr;
  };
  OpenMp found;
  if (find(found.parallel, "GOMP_parallel") && find(found.max_threads, "omp_get_max_threads") &&
      find(found.thread_count, "omp_get_num_threads") &&
      find(found.thread_number, "omp_get_thread_num")) {
    return found;
  }
  return {};
}

}  // namespace

void borrow_openmp_team(const char* path) { openmp = openmp_of(path); }

bool run_on_openmp_of(const char* path, void (*work)(void*, size_t), void* job, size_t count) {
  static const OpenMp kRuntime = openmp_of(path);
  if (kRuntime.parallel == nullptr) return false;
  Region region{kRuntime, work, job, count};
  kRuntime.parallel(Region::enter, &region, 0, 0);
  return true;
}

bool run_on_openmp_team(void (*work)(void*, size_t), void* job, size_t count) {
  const OpenMp runtime = openmp;
  // A team of another size would make OpenMP start or end threads at each change of hands.
  if (runtime.parallel == nullptr || runtime.max_threads() != worker_count()) return false;
  Region region{runtime, work, job, count};
  runtime.parallel(Region::enter, &region, 0, 0);
  return true;
}

}  // namespace ortbridge::ort_ops
