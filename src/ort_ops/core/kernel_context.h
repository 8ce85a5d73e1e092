// A kernel's view of ONNX Runtime: its attributes, inputs, outputs, memory and threads.
#pragma once

#include <onnxruntime_c_api.h>

#include "kernels/core/operator.h"

namespace ortbridge::ort_ops {

// Throws the status's message, if there is one.
void check(const OrtApi& api, OrtStatus* status);

kernels::Tensor describe(const OrtApi& api, const OrtValue* value);

class NodeAttributes : public kernels::AttributeReader {
 public:
  NodeAttributes(const OrtApi& api, const OrtKernelInfo* info) : api_(api), info_(info) {}
  std::optional<int64_t> integer(IntegerName name) const override;
  std::optional<float> real(RealName name) const override;
  std::optional<std::string> text(TextName name) const override;
  std::optional<std::vector<int64_t>> integers(IntegersName name) const override;

 private:
  bool found(OrtStatus* status) const;
  const OrtApi& api_;
  const OrtKernelInfo* info_;
};

class KernelContext : public kernels::Context {
 public:
  KernelContext(const OrtApi& api, OrtKernelContext* context, OrtAllocator* allocator);
  KernelContext(const KernelContext&) = delete;
  KernelContext& operator=(const KernelContext&) = delete;
  ~KernelContext() override;

  // Reads the node's inputs as the view table in its input 0 describes them.
  // With `in_place`, output 0 is all of the buffer that operand 0 lies in.
  void read_views(bool in_place = false);

  int output_count() const override;
  kernels::Tensor output(int i, DType dtype, const kernels::Dims& shape) override;
  void* scratch_bytes(size_t bytes) override;
  void parallel_for(int64_t tasks, const std::function<void(int64_t, int)>& body) override;
  int workers() const override;
  void will_stream(const void* weight, int64_t bytes) override;

 private:
  kernels::Tensor buffer(size_t index) const;

  const OrtApi& api_;
  OrtKernelContext* context_;
  OrtAllocator* allocator_;
  int workers_;
  std::vector<void*> scratch_;
  bool in_place_ = false;
};

}  // namespace ortbridge::ort_ops
