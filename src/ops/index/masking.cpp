// Operators whose places, or whose result's size, follow from a mask or from counts.
#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// For each true element of a flat mask, how many come before it; `otherwise` for the others.
Value ranks_of(Builder& b, Value mask, const Size& otherwise) {
  return b.where(mask, cumsum(b, mask, 0) - 1, otherwise);
}

// The values at the true elements of a flat mask, cut off or filled up to `count`.
Value compacted(Builder& b, Value values, Value mask, const Size& count, const Operand& fill) {
  Shape shape = values.shape();
  shape[0] = count + 1;
  const Value places = b.min(ranks_of(b, mask, count), count);
  return b.slice(scatter_slices(b, b.full(shape, fill, values.dtype()), 0, {places}, values), 0, 0,
                 count);
}

Value flat_mask(Builder& b, const Call& call, const Shape& shape) {
  // Tracing does not check this.
  b.check(b.tensor(call.tensor("mask").dtype() == DType::boolean, DType::boolean),
          call.op() + " needs a mask of dtype bool");
  return b.flatten(b.expand(b.cast(call.tensor("mask"), DType::boolean), shape));
}

Values nonzero(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Value found = true_coordinates(b, x.rank() == 0 ? b.flatten(x) : x, call.result().shape[0]);
  return {b.swap_axes(b.slice(found, 0, 0, x.rank()), 0, 1)};
}

Values nonzero_static(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  Values columns;
  for (int d = 0; d < x.rank(); ++d) {
    columns.push_back(
        b.reshape(b.expand(b.iota(x.size(d), d, x.rank()), x.shape()), {x.numel(), 1}));
  }
  return {compacted(b, b.concat(columns, 1), b.flatten(b.cast(x, DType::boolean)),
                    call.size("size"), call.size("fill_value"))};
}

Values masked_select(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Shape shape = broadcast(x.shape(), call.tensor("mask").shape());
  const Value places = true_coordinates(b, flat_mask(b, call, shape), call.result().shape[0]);
  return {gather_slices(b, b.flatten(b.expand(x, shape)), 0, {b.squeeze(places, 0)})};
}

Values masked_scatter(Builder& b, const Call& call) {
  const Shape& shape = call.result().shape;
  const Value mask = flat_mask(b, call, shape);
  // The element in front serves the false places, so that only a source too short is out of range.
  const Value source = b.pad(b.flatten(call.tensor("source")), 0, 1, 0);
  const Value taken = gather_slices(b, source, 0, {ranks_of(b, mask, -1) + 1});
  return {b.where(b.reshape(mask, shape), b.reshape(taken, shape), call.tensor("self"))};
}

Values masked_scatter_backward(Builder& b, const Call& call) {
  const Value grad = call.tensor("grad_output");
  const Shape& shape = call.result().shape;
  const Value mask = flat_mask(b, call, grad.shape());
  return {b.reshape(compacted(b, b.flatten(grad), mask, product(shape), 0), shape)};
}

// Each index of `repeats`, as many times as it says.
Values repeat_interleave(Builder& b, const Call& call) {
  const Value repeats = b.cast(call.tensor("repeats"), DType::int64);
  const Size count = call.result().shape[0];
  const Value total = sum(b, repeats, {0});
  b.check(b.ge(repeats, 0), "repeats can not be negative");
  if (call.has("output_size")) {
    b.check(b.eq(total, count), "output_size is not the sum of the repeats");
    return {segment_of_each(b, cumsum(b, repeats, 0), count)};
  }
  // Range gives a vector whose length the new symbol is read from.
  const Value zero = b.tensor(0, DType::int64), one = b.tensor(1, DType::int64);
  const Value positions = b.onnx("Range", {zero, total, one}, {DType::int64, {count}});
  const Value ends = b.min(b.max(cumsum(b, repeats, 0), 0), total);
  const Value slots = b.pad(positions * 0, 0, 0, 1);
  const Value passed = cumsum(b, scatter_slices(b, slots, 0, {ends}, one, "add"), 0);
  return {gather_slices(b, passed, 0, {positions})};
}

Values bincount(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Value weights = call.has("weights") ? call.tensor("weights") : b.tensor(1, DType::int64);
  const bool fits = !call.has("weights") || weights.shape() == x.shape();
  unsupported_if(x.rank() != 1 || !is_integer(x.dtype()) || !fits, "operands that eager refuses");
  const Value bins = b.cast(x, DType::int64);
  b.check(b.ge(bins, 0), "bincount only supports 1-d non-negative integral inputs");
  const Value length = b.max(amax(b, b.pad(bins + 1, 0, 1, 0), {0}), call.size("minlength"));
  const Value positions =
      b.onnx("Range", {b.tensor(0, DType::int64), length, b.tensor(1, DType::int64)},
             {DType::int64, call.result().shape});
  const DType dtype = call.result().dtype;
  return {scatter_slices(b, b.cast(positions * 0, dtype), 0, {b.max(bins, 0)},
                         b.cast(weights, dtype), "add")};
}

const Lowering kBincount({"aten.bincount"}, bincount);
const Lowering kNonzero({"aten.nonzero"}, nonzero);
const Lowering kNonzeroStatic({"aten.nonzero_static"}, nonzero_static);
const Lowering kMaskedSelect({"aten.masked_select"}, masked_select);
const Lowering kMaskedScatter({"aten.masked_scatter"}, masked_scatter);
const Lowering kMaskedScatterBackward({"aten.masked_scatter_backward"}, masked_scatter_backward);
const Lowering kRepeatInterleave({"aten.repeat_interleave.Tensor"}, repeat_interleave);

}  // namespace

Value segment_of_each(Builder& b, Value ends, const Size& count) {
  const Value one = b.tensor(1, DType::int64);
  const Value marks = scatter_slices(b, b.zeros({DType::int64, {count + 1}}), 0,
                                     {b.clamp(b.cast(ends, DType::int64), 0, count)}, one, "add");
  return b.slice(cumsum(b, marks, 0), 0, 0, count);
}

}  // namespace ortbridge
