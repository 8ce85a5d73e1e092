// The optimizer's kernels, on the threads that PyTorch's own optimizers would use.
#pragma once

#include <string>

#include "kernels/optimizer/adam.h"
#include "ort_ops/core/library.h"

namespace ortbridge::ort_ops {

struct OpenMpThreads {
  // A loaded library that links to the OpenMP runtime. If it has none, the caller does all.
  std::string library;
  int count = 1;
};

ORTBRIDGE_EXPORT void adam_step(const kernels::AdamSettings& settings,
                                std::span<const kernels::AdamTensors> tensors,
                                const OpenMpThreads& threads);
ORTBRIDGE_EXPORT double sum_of_squares(std::span<const std::span<const float>> tensors,
                                       const OpenMpThreads& threads);

}  // namespace ortbridge::ort_ops
