#pragma once

#include "kernels/core/operator.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

// Scratch floats for each worker, with room for one vector more.
class WorkerBuffers {
 public:
  WorkerBuffers(Context& context, int64_t floats)
      : size_(round_up(floats, kPanelWidth) + kPanelWidth),
        data_(context.scratch<float>(Dims{size_, context.workers()}.product())) {}
  float* operator[](int worker) const { return data_ + worker * size_; }

 private:
  int64_t size_;
  float* data_;
};

// Enough tasks that a thread which starts late does not hold up the rest.
inline int64_t wanted_tasks(const Context& context) {
  return context.workers() == 1 ? 1 : 4 * context.workers();
}

}  // namespace ortbridge::kernels
