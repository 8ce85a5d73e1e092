// The result of a 1x1 convolution, made row by row as a depthwise convolution asks for it.
#pragma once

#include "kernels/image/convolution/problem.h"
#include "kernels/image/convolution/worker_buffers.h"

namespace ortbridge::kernels {

// Each worker keeps as many rows as one window spans, so it makes a row once on its way down.
class ExpandedRows {
 public:
  ExpandedRows(Context& context, const Convolution& problem);

  float* data() const { return buffers_[0]; }
  // Where a pixel lies, from data() on. Its row stays there while the worker is at one window.
  int64_t offset(int64_t sample, const Axes& at, int worker);

 private:
  const Expansion& expansion_;
  int64_t channels_;
  int64_t slots_;
  WorkerBuffers buffers_;
  // For each worker and slot, the row of the batch that it holds.
  std::vector<std::vector<int64_t>> held_;
};

}  // namespace ortbridge::kernels
