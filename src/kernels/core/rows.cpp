#include "kernels/core/rows.h"

namespace ortbridge::kernels {

const Tensor& input_with_rows(Context& context, int i) {
  const Tensor& tensor = context.input(i);
  require(tensor.rank() > 0, "input ", i, " must have at least one dimension");
  return tensor;
}

Rows::Rows(Context& context, int i, const Dims& shape, bool optional, DType dtype)
    : present_(!optional || context.has_input(i)) {
  if (!present_) return;
  Tensor tensor = context.input(i, dtype).broadcast_to(shape);
  if (shape[-1] > 1 && tensor.strides[-1] != 1) {
    // Rows that repeat are copied once.
    for (int d = 0; d + 1 < tensor.rank(); ++d) {
      if (tensor.strides[d] == 0 && shape[d] > 1) tensor.shape[d] = 1;
    }
    tensor = context.dense(tensor).broadcast_to(shape);
  }
  data_ = tensor.data;
  starts_ = row_starts(tensor);
}

const float* optional_floats(Context& context, int i, int64_t count) {
  if (!context.has_input(i)) return nullptr;
  const Tensor& tensor = context.input(i, DType::float32);
  require(tensor.numel() == count, "input ", i, " must have ", count,
          " elements, but its shape is ", tensor.shape);
  return context.dense(tensor).as<float>();
}

}  // namespace ortbridge::kernels
