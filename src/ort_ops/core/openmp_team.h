// Lets kernels run on PyTorch's own OpenMP threads.
//
// ONNX Runtime's pool must sleep between parallel loops, or it would spin through PyTorch's turn,
// and waking it costs more than a small kernel. PyTorch's threads spin for a while after each loop
// anyway: used as our team they are there at once, and they no longer compete with us.
#pragma once

#include <cstddef>

#include "ort_ops/core/library.h"

namespace ortbridge::ort_ops {

// From now on this thread uses the OpenMP runtime that the loaded library at `path` links to, if it
// has one. Other threads do not, since OpenMP would start a team for each.
ORTBRIDGE_EXPORT void borrow_openmp_team(const char* path);

// Calls work(job, i) once for each i below `count`, in parallel, and gives true. Gives false, and
// does nothing, unless this thread has a team of worker_count() threads.
bool run_on_openmp_team(void (*work)(void*, size_t), void* job, size_t count);

// The same on any thread and with a team of any size, for work that stands in for PyTorch's own.
// `path` is as above, and the same in each call.
bool run_on_openmp_of(const char* path, void (*work)(void*, size_t), void* job, size_t count);

}  // namespace ortbridge::ort_ops
