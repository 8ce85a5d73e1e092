// PyTorch's threads, as far as they can be reached with no link to it.
#pragma once

#include <cstddef>

namespace ortbridge::ort_ops {

// All null if the library is not loaded, or has no OpenMP.
struct OpenMp {
  // `path` is of a loaded library that links to PyTorch's.
  static OpenMp of(const char* path);

  // Calls work(job, i) once for each i below `count`, on this thread's team. The caller gets 0.
  void run(void (*work)(void*, size_t), void* job, size_t count) const;

  // GCC's entry points, which LLVM's and Intel's runtimes have too.
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags) = nullptr;
  int (*thread_count)() = nullptr;
  int (*thread_number)() = nullptr;
  // What torch.get_num_threads() gives on this thread.
  int (*pytorch_threads)() = nullptr;
};

}  // namespace ortbridge::ort_ops
