// Hands torch tensors to the optimizer's kernels. Each function leaves alone what its kernel cannot
// take, and gives the places of those.
#pragma once

#include <utility>
#include <vector>

#include "bindings/handoff/torch_tensor.h"
#include "ort_ops/optimizer.h"

namespace ortbridge::runtime {

// `rows` is a tuple of tuples: (step, gradient, parameter, mean, square), and for AMSGrad the
// largest square. A step is the number of this one, or a tensor that counts those before it, and
// which is advanced.
std::vector<size_t> adam_step(const kernels::AdamSettings& settings, PyObject* rows,
                              const ort_ops::OpenMpThreads& threads);

// `tensors` is a tuple.
std::pair<double, std::vector<size_t>> sum_of_squares(PyObject* tensors,
                                                      const ort_ops::OpenMpThreads& threads);

}  // namespace ortbridge::runtime
