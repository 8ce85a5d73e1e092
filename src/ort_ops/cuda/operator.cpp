#include "ort_ops/cuda/operator.h"

#include <utility>

#include "ort_ops/core/kernel_context.h"
#include "ort_ops/cuda/memory.h"
#include "schema/cuda_nodes.h"
#include "schema/view_table.h"

namespace ortbridge::cuda {

using ort_ops::check;

std::vector<Operator>& operators() {
  static std::vector<Operator> all;
  return all;
}

Context::Context(const OrtApi& api, OrtKernelContext* context, const Run& run)
    : api_(api), context_(context), run_(run) {
  const Tensor table = buffer(0);
  numbers_ = {table.as<int64_t>(), static_cast<size_t>(table.shape[0])};
  const auto take = [this](size_t count) {
    return std::exchange(numbers_, numbers_.subspan(count)).first(count);
  };
  inputs_.reserve(std::min<size_t>(numbers_.size(), 16));
  for (size_t next_buffer = 1; !numbers_.empty();) {
    const int64_t entry = take(1)[0];
    if (entry == kNumbers) break;
    Operand& operand = inputs_.emplace_back(entry == kPositions ? Tensor{.dtype = DType::int64}
                                                                : buffer(next_buffer++));
    if (entry == kWholeBuffer) continue;
    const int64_t rank = entry == kPositions ? take(1)[0] : entry, offset = take(1)[0];
    operand.shape = Dims(take(rank));
    operand.strides = Dims(take(rank));
    if (entry == kPositions) operand.first_position = offset;
    if (operand.data != nullptr)
      operand.data = operand.as<char>() + offset * size_of(operand.dtype);
  }
}

Tensor Context::buffer(size_t index) const {
  const OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetInput(context_, index, &value));
  Tensor tensor = ort_ops::describe(api_, value);
  if (tensor.numel() == 0) tensor.data = nullptr;
  return tensor;
}

void Context::ask_for_output(int i, const Dims& shape) {
  OrtValue* value = nullptr;
  check(api_, api_.KernelContext_GetOutput(context_, i, shape.begin(), shape.size(), &value));
}

Tensor Context::output(int i, DType dtype, const Dims& shape) {
  const Dims strides = dense_strides(shape);
  torch::Handle tensor = torch::empty(shape, strides, dtype, run_.device);
  void* address = torch::describe(tensor.get()).data;
  give_output(i, std::move(tensor), address, shape);
  return {address, dtype, shape, strides};
}

void Context::give_output(int i, torch::Handle tensor, void* address, const Dims& shape) {
  {
    const Offer offer(std::move(tensor), address);
    ask_for_output(i, shape);
  }
  require(shape.product() == 0 || tensor_at(address) != nullptr,
          "ONNX Runtime did not take PyTorch's memory for output ", i);
}

void Context::give_written_input() { ask_for_output(0, buffer(1).shape); }

Tensor Context::scratch(DType dtype, const Dims& shape) {
  scratch_.push_back(torch::empty(shape, dense_strides(shape), dtype, run_.device));
  return torch::describe(scratch_.back().get());
}

Dims common_shape(std::span<const Operand> operands) {
  Dims shape;
  for (const Operand& operand : operands) {
    while (shape.size() < operand.rank()) shape.push_back(1);
  }
  for (const Operand& operand : operands) {
    for (int d = -operand.rank(); d < 0; ++d) {
      if (operand.shape[d] != 1) shape[d] = operand.shape[d];
    }
  }
  return shape;
}

Operand broadcast(const Operand& operand, const Dims& shape) {
  return {operand.broadcast_to(shape), operand.first_position};
}

}  // namespace ortbridge::cuda
