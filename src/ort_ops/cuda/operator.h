// What a CUDA operator is. It only queues work on the stream, and never waits for the device.
#pragma once

#include "kernels/core/operator.h"
#include "ort_ops/cuda/codegen/tiling.h"
#include "ort_ops/cuda/run.h"
#include "ort_ops/cuda/torch_api.h"

namespace ortbridge::cuda {

using kernels::AttributeReader;
using kernels::Dims;
using kernels::require;
using kernels::Tensor;

// One call of one kernel. The compiler is the only source of these nodes, so they are not checked
// as a file's are.
class Context {
 public:
  Context(const OrtApi& api, OrtKernelContext* context, const Run& run);

  const std::vector<Operand>& inputs() const { return inputs_; }
  // What follows the operands in the table.
  std::span<const int64_t> numbers() const { return numbers_; }

  // Allocates an output: dense and not initialized.
  Tensor output(int i, DType dtype, const Dims& shape);
  // Makes `tensor`, which lies at `address`, an output.
  void give_output(int i, torch::Handle tensor, void* address, const Dims& shape);
  // For an operator that writes operand 0: makes its buffer output 0.
  void give_written_input();
  // Dense memory that lasts until the kernel returns, and on the stream until its work is done.
  Tensor scratch(DType dtype, const Dims& shape);

  const Run& run() const { return run_; }
  // The device to the driver. A stand-in for that has one, for tensors on the host.
  int card() const { return std::max(run_.device, 0); }

 private:
  Tensor buffer(size_t index) const;
  void ask_for_output(int i, const Dims& shape);

  const OrtApi& api_;
  OrtKernelContext* context_;
  const Run& run_;
  std::vector<Operand> inputs_;
  std::span<const int64_t> numbers_;
  std::vector<torch::Handle> scratch_;
};

// Built from a node's attributes, once. Several threads may be inside run() at a time.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Context& context) const = 0;
};

struct Operator {
  const char* name;
  std::unique_ptr<Kernel> (*create)(const AttributeReader&);
  bool in_place = false;
};

std::vector<Operator>& operators();

// `const Register<Concat> kConcat("Concat");` adds an operator.
template <class K>
struct Register {
  explicit Register(FusedName name) {
    auto create = [](const AttributeReader& attributes) -> std::unique_ptr<Kernel> {
      return std::make_unique<K>(attributes);
    };
    operators().push_back({name.c_str(), create, name->home == schema::cpu_in_place});
  }
};

// The shape that the operands broadcast to.
Dims common_shape(std::span<const Operand> operands);
Operand broadcast(const Operand& operand, const Dims& shape);

}  // namespace ortbridge::cuda
