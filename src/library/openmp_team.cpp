#include "library/openmp_team.h"

#include <dlfcn.h>

#include <atomic>

namespace ortbridge::library {
namespace {

// GCC's entry points, which LLVM's and Intel's runtimes have too.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*max_threads)() = nullptr;
};

thread_local OpenMp openmp;

struct Region {
  void (*work)(void*, size_t);
  void* job;
  size_t count;
  std::atomic<size_t> next = 0;

  static void enter(void* self) {
    auto& region = *static_cast<Region*>(self);
    for (size_t i = region.next++; i < region.count; i = region.next++) region.work(region.job, i);
  }
};

}  // namespace

void borrow_openmp_team(const char* path) {
  void* handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return;
  openmp = {reinterpret_cast<decltype(OpenMp::parallel)>(dlsym(handle, "GOMP_parallel")),
            reinterpret_cast<decltype(OpenMp::max_threads)>(dlsym(handle, "omp_get_max_threads"))};
}

bool run_on_openmp_team(void (*work)(void*, size_t), void* job, size_t count) {
  const OpenMp runtime = openmp;
  // A team of another size would make OpenMP start or end threads at each change of hands.
  if (runtime.parallel == nullptr || runtime.max_threads == nullptr ||
      runtime.max_threads() != worker_count()) {
    return false;
  }
  Region region{work, job, count};
  runtime.parallel(Region::enter, &region, 0, 0);
  return true;
}

}  // namespace ortbridge::library
