// Shapes matrix products for cuBLAS, which PyTorch calls for us.
#include <algorithm>

#include "ir/window.h"
#include "ops/cuda/definitions.h"
#include "ops/cuda/torch_call.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

bool is_transposed(Value matrix) {
  const Window window = window_of(matrix);
  return memory_order(window.sizes, window.strides) == Integers{1, 0};
}

// In its own memory order, so that a matrix and its transpose share the copy.
Value padded(Builder& b, Value matrix, int axis, const Size& more) {
  if (more == 0) return matrix;
  if (!is_transposed(matrix)) return b.pad(matrix, axis, 0, more);
  return b.swap_axes(b.pad(b.swap_axes(matrix, 0, 1), 1 - axis, 0, more), 0, 1);
}

// The fast kernels need rows that start on 16 bytes. Without them, as for a vocabulary of 50257, a
// large product takes several times as long as a padded copy and its product.
Values pad_rows(Builder& b, const Node& node) {
  constexpr int64_t kAligned = 8, kPadTo = 64, kLarge = 256;
  Value left = node.input(0), right = node.input(1), bias = node.input(2);
  if (left.rank() != 2 || !is_half(left.dtype()) ||
      (bias && bias.shape() != Shape{right.size(1)})) {
    return {};
  }
  const Shape sizes{left.size(0), left.size(1), right.size(1)};
  const auto is_small = [](const Size& size) {
    return size.is_constant() && size.value() < kLarge;
  };
  if (std::ranges::any_of(sizes, is_small)) return {};
  const bool is_row[] = {is_transposed(left), !is_transposed(left) || is_transposed(right), true};
  Shape more(3);
  for (int d = 0; d < 3; ++d) {
    if (!is_row[d] || !sizes[d].is_constant() || sizes[d].value() % kAligned == 0) continue;
    more[d] = kPadTo - sizes[d].value() % kPadTo;
  }
  if (more == Shape(3)) return {};
  left = padded(b, padded(b, left, 0, more[0]), 1, more[1]);
  right = padded(b, padded(b, right, 0, more[1]), 1, more[2]);
  if (bias) bias = b.pad(bias, 0, 0, more[2]);
  const Value product = b.fused("Matmul", {left, right, bias},
                                {{node.output().dtype(), {left.size(0), right.size(1)}}})[0];
  return {b.slice(b.slice(product, 0, 0, sizes[0]), 1, 0, sizes[2])};
}

// Under autocast a weight's gradient is rounded to 16 bits and widened again, in a pass of its own.
// cuBLAS can write float32 at once.
Values write_wide(Builder& b, const Node& cast) {
  const ViewChain chain(cast.input(0));
  const Node* product = chain.base().made_by(kMatmulOp);
  const auto is_returned = [](const Reader& reader) { return reader.node->is("return"); };
  if (product == nullptr || product->input(2) || !is_half(chain.base().dtype()) ||
      cast.output().dtype() != DType::float32 || readers_of(chain.base()).size() != 1 ||
      !std::ranges::all_of(readers_of(cast.output()), is_returned)) {
    return {};
  }
  b.graph().set_position(product->position);
  const Type type{DType::float32, chain.base().shape()};
  return {chain.apply(b, b.fused("Matmul", product->inputs, {type})[0])};
}

// PyTorch's C interface takes no Scalar, so `linear` stands for `addmm`.
Values call(Builder& b, const Node& node) {
  const Value left = node.input(0), right = node.input(1), bias = node.input(2);
  const Type& type = node.output().type();
  if (bias) {
    TorchCall linear(b, "aten.linear.default");
    return linear.tensor(left)
        .tensor(b.swap_axes(right, 0, 1))
        .some()
        .tensor(bias)
        .result(type)
        .emit();
  }
  const bool widens = type.dtype != left.dtype();
  TorchCall product(
      b, std::string(left.rank() == 2 ? "aten.mm." : "aten.bmm.") + (widens ? "dtype" : "default"));
  product.tensor(left).tensor(right);
  if (widens) product.dtype(type.dtype);
  return product.result(type).emit();
}

}  // namespace

bool passes::shape_matmuls(Graph& graph) {
  const bool widened = rewrite_nodes(graph, "pointwise.cast", write_wide);
  return rewrite_nodes(graph, kMatmulOp, pad_rows) || widened;
}

bool passes::call_matmuls(Graph& graph) { return rewrite_nodes(graph, kMatmulOp, call); }

}  // namespace ortbridge
