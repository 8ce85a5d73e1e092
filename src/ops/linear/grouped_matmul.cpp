// The products of a mixture of experts. kernels/gemm/grouped_gemm.cpp says what they compute.
#include "ops/definition.h"
#include "ops/linear/matmul.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

Value grouped(Builder& b, Value left, Value right, Value ends) {
  const DType dtype = left.dtype();
  unsupported_if(!is_float(dtype) || right.dtype() != dtype, "these dtypes");
  // Only the experts that are used should be read, so bfloat16 is not widened beforehand.
  if (dtype == DType::float16) return grouped(b, b.widen(left), b.widen(right), ends);
  const Shape shape = right.rank() == 3 ? Shape{left.size(0), right.size(2)}
                                        : Shape{ends.size(0), left.size(0), right.size(1)};
  return b.fused("GroupedGemm", {left, right, b.cast(ends, DType::int64)},
                 {{widened(dtype), shape}})[0];
}

// Every group takes the whole axis, and a mask keeps what is its own.
Values by_masks(Builder& b, const Node& node) {
  const Value left = node.input(0), right = node.input(1);
  const bool by_rows = right.rank() == 3;
  const Size groups = node.input(2).size(0);
  const Value ends = b.reshape(node.input(2), {groups, 1, 1});
  const Value begins = b.slice(b.pad(ends, 0, 1, 0), 0, 0, groups);
  const Value place = b.iota(left.size(by_rows ? 0 : 1), 1, 3);
  const Value inside = b.ge(place, begins) & b.lt(place, ends);
  if (by_rows) return {sum(b, b.where(inside, matmul(b, left, right), 0), {0})};
  return {matmul(b, b.where(b.swap_axes(inside, 1, 2), left, 0), b.where(inside, right, 0))};
}

Values grouped_mm(Builder& b, const Call& call) {
  unsupported_if(call.has("bias"), "a bias");
  const Value left = call.tensor("self"), right = call.tensor("mat2");
  if (!call.has("offs")) return {matmul(b, left, right)};
  if (left.rank() == 2) return {grouped(b, left, right, call.tensor("offs"))};
  const Value by_rows =
      grouped(b, b.swap_axes(right, 0, 1), b.swap_axes(left, 1, 2), call.tensor("offs"));
  return {b.swap_axes(by_rows, 0, 1)};
}

// `transformers` calls operators of its own for the dtypes that PyTorch's cannot be traced with.
Values experts(Builder& b, const Call& call) {
  const Value x = call.tensor("input"), weight = call.tensor("weight"), ends = call.tensor("offs");
  if (!call.has("grad_output")) return {grouped(b, x, weight, ends)};
  const Value dy = call.tensor("grad_output");
  // The weights are mostly stored transposed, and their gradient should lie as they do.
  const Value by_output = grouped(b, b.swap_axes(dy, 0, 1), x, ends);
  return {grouped(b, dy, b.swap_axes(weight, 1, 2), ends), b.swap_axes(by_output, 1, 2)};
}

const Define kGroupedGemm("GroupedGemm", {.standard = by_masks, .has_kernel = has_product_kernel});
const Lowering kGroupedMm({"aten._grouped_mm"}, grouped_mm);
const Lowering kExperts({"transformers.grouped_mm_fallback",
                         "transformers.grouped_mm_fallback_backward"},
                        experts);

}  // namespace
}  // namespace ortbridge
