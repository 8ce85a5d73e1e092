// Adam's update and the norm of its gradients, over many dense float32 tensors at once.
//
// These are no operators: a step writes hundreds of tensors in place, and has no graph to run.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace ortbridge::kernels {

// Calls body(task) for each task below the count, on any threads.
using TaskRunner = std::function<void(int64_t, const std::function<void(int64_t)>&)>;

// Where the weight decay and the bias correction come in, numbered as FusedAdam's modes are.
enum class AdamRule : uint8_t {
  // The decay joins the gradient. Epsilon is added to the root before that is corrected.
  l2,
  // The decay follows the update, and epsilon is as above.
  transformers,
  // The decay comes first, and epsilon is added to the corrected root.
  torch,
};

struct AdamSettings {
  AdamRule rule = AdamRule::torch;
  double learning_rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  bool corrects_bias = true;
  // Gradients are read as this multiple of themselves, which clips them, or negates them.
  double gradient_scale = 1;
};

// `count` elements each. What is written overlaps nothing else of the step.
struct AdamTensors {
  int64_t count = 0;
  // From 1.
  double step = 1;
  const float* gradient = nullptr;
  float* parameter = nullptr;
  float* mean = nullptr;
  float* square = nullptr;
  // Only for AMSGrad.
  float* largest_square = nullptr;
};

void adam_step(const AdamSettings& settings, std::span<const AdamTensors> tensors,
               const TaskRunner& run);

// It does not depend on the number of threads.
double sum_of_squares(std::span<const std::span<const float>> tensors, const TaskRunner& run);

}  // namespace ortbridge::kernels
