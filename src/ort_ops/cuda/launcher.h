// Runs a program, with a kernel for each layout of operands that it meets.
#pragma once

#include <map>
#include <mutex>

#include "ort_ops/cuda/operator.h"

namespace ortbridge::cuda {

class Launcher {
 public:
  // Nodes with the same program share one, as the layers of a model mostly meet the same layouts.
  // The attribute `sizes_vary` says whether sizes may change from call to call.
  static std::shared_ptr<Launcher> of(const std::string& program,
                                      const AttributeReader& attributes);
  static std::shared_ptr<Launcher> of(const std::string& program, bool sizes_vary,
                                      const std::string& message = "");
  static bool sizes_vary(const AttributeReader& attributes);

  Launcher(KernelSpec program, bool sizes_vary);

  const KernelSpec& program() const { return program_; }
  // `operands` are the inputs and then the parts of each output, with strides for each axis of
  // `shape`.
  void launch(Context& context, const Dims& shape, std::span<const Operand> operands);

 private:
  struct Step;
  using Steps = std::vector<Step>;
  std::shared_ptr<const Steps> steps_for(int device, const Dims& shape,
                                         std::span<const Operand> operands);

  KernelSpec program_;
  bool sizes_vary_;
  std::mutex mutex_;
  std::map<std::vector<int64_t>, std::shared_ptr<const Steps>> by_layout_;
};

// Copies between tensors of one dtype that do not overlap. `from` broadcasts.
void copy(Context& context, const Operand& from, const Tensor& to, bool sizes_vary);

}  // namespace ortbridge::cuda
