// The threads that share a kernel's work.
//
// PyTorch's OpenMP threads spin for milliseconds after each of its loops, and would take the cores
// from any others. So a run borrows them as its helpers, where it can. OpenMP waits for each of
// them at the end, though, and starts a team for each calling thread. So beside a busy process, and
// on other threads than the first, the helpers are threads of our own.
#pragma once

#include <functional>

#include "ort_ops/core/helper.h"
#include "ort_ops/core/library.h"

namespace ortbridge::ort_ops {

// A team has `size` threads, or, if it `follows` PyTorch, at most so many. `pytorch` is the path of
// a loaded library that links to it. Only the calling thread `borrows`.
ORTBRIDGE_EXPORT void set_team(const char* pytorch, int size, bool follows, bool borrows);

// Calls `run`, which must not throw, and gives its kernels a team. Tells whether they had work for
// one, which is what `expects_work` should say the next time.
ORTBRIDGE_EXPORT bool run_with_team(bool expects_work, const std::function<void()>& run);

// For the kernel that starts now. Runs on several threads share the cores.
int team_size();

// The next job reads this weight. Calls repeat, so its helpers then fetch their shares of the
// weight that came after this one the last time. That fills the time between two products of one
// row.
void note_stream(Stretch weight);

// Calls work(job, 0), and offers work(job, i) to a helper for each other i below `count`. Any one
// call must be able to do all the work. False if this thread is not within run_with_team.
bool run_on_team(Work work, void* job, size_t count);

}  // namespace ortbridge::ort_ops
