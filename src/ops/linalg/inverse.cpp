// The inverse of a matrix.
#include "ops/control/loop.h"
#include "ops/definition.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// Clears column k of each [n, 2n] matrix but for a 1 in row k, which it first gives the best pivot.
Values eliminate_column(Builder& b, Value k, const Values& state) {
  const Type& type = state[0].type();
  const Size& batch = type.shape[0];
  const Size& n = type.shape[1];
  const auto line = [&](Value x, int axis) {
    Shape shape = x.shape();
    shape[axis] = 1;
    return b.onnx("Gather", {x, b.reshape(k, {1})}, {x.dtype(), shape}, {{"axis", axis}});
  };
  const Value row = b.iota(n, 1, 3);
  const Value candidates = b.where(b.ge(row, k), b.abs(line(state[0], 2)), -1);
  const Value best = b.onnx("ArgMax", {candidates}, {DType::int64, {batch, 1, 1}}, {{"axis", 1}});
  const Value order = b.where(b.eq(row, k), best, b.where(b.eq(row, best), k, row));
  const Value swapped =
      b.onnx("GatherElements", {state[0], b.expand(order, type.shape)}, type, {{"axis", 1}});
  const Value pivot = line(line(swapped, 1), 2);
  const Value unit = line(swapped, 1) / pivot;
  return {b.where(b.eq(row, k), unit, swapped - line(swapped, 2) * unit),
          b.where(b.eq(state[1], 0) & b.eq(pivot, 0), k + 1, state[1])};
}

// Gauss-Jordan elimination turns [A, I] into [I, inverse of A].
Values inverse_in_onnx(Builder& b, const Node& node) {
  const Value matrices = node.input(0);
  const Size& n = matrices.size(-1);
  const Size batch = node.output(1).numel();
  const Shape shape{batch, n, n};
  const Value identity = b.cast(b.eq(b.iota(n, 0, 2), b.iota(n)), matrices.dtype());
  const Value both = b.concat({b.reshape(matrices, shape), b.expand(identity, shape)}, 2);
  const Values last =
      repeat(b, n, {both, b.zeros({DType::int64, {batch, 1, 1}})}, eliminate_column);
  return {b.reshape(b.slice(last[0], 2, n, n), matrices.shape()),
          b.reshape(last[1], node.output(1).shape())};
}

Values inverse_in_contrib(Builder& b, const Node& node) {
  // ONNX Runtime's operator does not say which matrices are singular.
  if (!node.output(1).users().empty()) return {};
  return {b.onnx("com.microsoft.Inverse", {node.input(0)}, node.output().type())};
}

const Define kDefinition("Inverse", {.standard = inverse_in_onnx,
                                     .contrib = inverse_in_contrib,
                                     .has_kernel = always});

Values linalg_inv_ex(Builder& b, const Call& call) {
  const Value matrices = call.tensor("A");
  unsupported_if(matrices.dtype() != DType::float32 && matrices.dtype() != DType::float64,
                 "this dtype");
  Values results = b.fused("Inverse", {matrices}, {matrices.type(), call.result(1)});
  if (call.flag("check_errors")) {
    b.check(b.eq(results[1], 0), "torch.linalg.inv: the input matrix is singular",
            {{"bad_matrix", 1}});
  }
  return results;
}

const Lowering kInverse({"aten.linalg_inv_ex"}, linalg_inv_ex);

}  // namespace
}  // namespace ortbridge
