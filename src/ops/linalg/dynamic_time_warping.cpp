// onnxruntime::DynamicTimeWarping: the cheapest path through a matrix of costs.
#include <limits>

#include "ops/control/loop.h"
#include "ops/definition.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// Where the path to a cell comes from.
enum Step { kDiagonal, kVertical, kHorizontal };

// Cells of one antidiagonal do not depend on each other. Its totals and steps are listed by row.
Values sum_antidiagonal(Builder& b, Value index, const Values& state) {
  const Value costs = state[0];
  const Value before = state[1];
  const Value corner = state[2];
  const Size& rows = costs.size(0);
  const Value above = b.slice(b.pad(before, 0, 1, 0, kInfinity), 0, 0, rows);
  const Value diagonal = b.lt(corner, above) & b.lt(corner, before);
  const Value vertical = b.lt(above, corner) & b.lt(above, before);
  const Value column = index - b.iota(rows, 0, 2);
  const Value nearest = b.clamp(column, 0, costs.size(1) - 1);
  const Value cost = b.onnx("GatherElements", {costs, nearest}, before.type(), {{"axis", 1}});
  const Value total = cost + b.where(diagonal, corner, b.where(vertical, above, before));
  const Value step =
      b.where(diagonal, int{kDiagonal}, b.where(vertical, int{kVertical}, int{kHorizontal}));
  return {costs, b.where(b.eq(column, nearest), total, kInfinity), above, step};
}

// Collects one cell of the path, and moves to the one before. Past the start, an index is negative.
Values step_back(Builder& b, Value /*index*/, const Values& state) {
  const Value steps = state[0];
  const Value row = state[1];
  const Value column = state[2];
  const Value place = b.max(b.concat({row + column, row}, 0), 0);
  const Value step = b.onnx("GatherND", {steps, place}, row.type());
  return {steps, row - b.ne(step, int{kHorizontal}), column - b.ne(step, int{kVertical}),
          b.concat({row, column}, 0)};
}

Values warping_in_onnx(Builder& b, const Node& node) {
  const Value costs = node.input(0);
  const Size& rows = costs.size(0);
  const Size& columns = costs.size(1);
  const Size longest = min(costs.numel(), max(rows + columns - 1, 0));
  const Value nothing = b.full({rows, 1}, kInfinity, costs.dtype());
  const Value origin = b.where(b.eq(b.iota(rows, 0, 2), 0), 0, nothing);
  const Value steps = repeat(b, longest, {costs, nothing, origin}, sum_antidiagonal)[3];
  const Value backwards =
      repeat(b, longest, {steps, b.sizes({rows - 1}), b.sizes({columns - 1})}, step_back)[3];
  const Value cells =
      b.onnx("Gather", {backwards, (longest - 1) - b.iota(longest)}, backwards.type());
  const Value inside = b.ge(b.select(cells, 1, 0), 0) & b.ge(b.select(cells, 1, 1), 0);
  return {b.onnx("Compress", {b.cast(b.swap_axes(cells, 0, 1), DType::int32), inside},
                 node.output().type(), {{"axis", 1}})};
}

Values warping_in_contrib(Builder& b, const Node& node) {
  if (node.input(0).dtype() != DType::float32) return {};
  return {b.onnx("com.microsoft.DynamicTimeWarping", node.inputs, node.output().type())};
}

const Define kDefinition("DynamicTimeWarping", {.standard = warping_in_onnx,
                                                .contrib = warping_in_contrib,
                                                .has_kernel = always});

Values dynamic_time_warping(Builder& b, const Call& call) {
  // The user may have defined the operator, with other names for its arguments.
  Value costs = b.widen(call.tensor(call.name_at(0)));
  if (costs.rank() == 3 && costs.size(0) == 1) costs = b.squeeze(costs, 0);
  unsupported_if(costs.rank() != 2 || !is_float(costs.dtype()), "anything but a matrix of floats");
  return b.fused("DynamicTimeWarping", {costs}, {{DType::int32, call.result().shape}});
}

const Lowering kWarping({"onnxruntime.DynamicTimeWarping"}, dynamic_time_warping);

}  // namespace
}  // namespace ortbridge
