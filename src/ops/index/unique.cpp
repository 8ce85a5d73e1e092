// unique and unique_consecutive. Each NaN counts as another value, as in PyTorch.
#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

struct Runs {
  Value values, inverse, counts;
};

// The runs of equal slices along an axis. `count` is the symbol for their number.
Runs runs_of(Builder& b, Value x, int axis, const Size& count) {
  const Size& length = x.size(axis);
  const Value positions = b.iota(length);
  Integers others = all_axes(x);
  others.erase(others.begin() + axis);
  const Value before = b.slice(b.pad(x, axis, 1, 0), axis, 0, length);
  const Value is_first = any(b, b.ne(x, before), others) | b.eq(positions, 0);
  const Value starts = b.squeeze(true_coordinates(b, is_first, count), 0);
  const Value ends = b.slice(b.pad(starts, 0, 0, 1, length), 0, 1, count);
  return {gather_slices(b, x, axis, {starts}), cumsum(b, is_first, 0) - 1, ends - starts};
}

// A result that was not asked for is traced as empty.
Values wanted(Builder& b, const Call& call, Values results) {
  results.resize(call.result_count());
  for (size_t i = 1; i < results.size(); ++i) {
    const Type& type = call.result(i);
    unsupported_if(type.dtype != DType::int64 && product(type.shape) != 0,
                   "indices that PyTorch traces as floats");
    results[i] = product(type.shape) == 0 ? b.zeros(type) : b.reshape(results[i], type.shape);
  }
  return results;
}

Values unique(Builder& b, const Call& call) {
  const Sorted sorted = sort(b, b.flatten(call.tensor("self")), 0);
  const Runs runs = runs_of(b, sorted.values, 0, call.result().shape[0]);
  const Value inverse =
      scatter_elements(b, b.zeros(runs.inverse.type()), 0, sorted.indices, runs.inverse);
  return wanted(b, call, {runs.values, inverse, runs.counts});
}

Values unique_consecutive(Builder& b, const Call& call) {
  const Value x = call.has("dim") ? call.tensor("self") : b.flatten(call.tensor("self"));
  unsupported_if(x.rank() == 0, "a tensor with no dimensions");
  unsupported_if(call.result().shape.size() != x.rank(),
                 "a negative dim, which tracing gets wrong");
  const int axis = call.has("dim") ? call.axis("dim", x.rank()) : 0;
  const Runs runs = runs_of(b, x, axis, call.result().shape[axis]);
  return wanted(b, call, {runs.values, runs.inverse, runs.counts});
}

// ONNX's Unique sorts slices by their elements in turn. It gets integers, as it cannot order NaN:
// each element's rank among all of them.
Values unique_slices(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  unsupported_if(x.rank() == 0 || x.numel() == 0, "a tensor with no dimensions or no elements");
  const int axis = call.axis("dim", x.rank());
  const Size& length = x.size(axis);
  const Size& count = call.result().shape[axis];
  Shape others = x.shape();
  others.erase(others.begin() + axis);
  Value keys = b.flatten(b.move_axis(x, axis, 0));
  if (is_float(x.dtype())) {
    const Sorted sorted = sort(b, keys, 0);
    const Value before = b.slice(b.pad(sorted.values, 0, 1, 0), 0, 0, x.numel());
    const Value ranks = cumsum(b, b.ne(sorted.values, before), 0);
    keys = scatter_elements(b, b.zeros(ranks.type()), 0, sorted.indices, ranks);
  }
  keys = b.reshape(b.cast(keys, DType::int64), {length, product(others)});
  const Type each{DType::int64, {count}};
  const Node& found = b.graph().add(
      "Unique", {keys},
      {{DType::int64, {count, product(others)}}, each, {DType::int64, {length}}, each},
      {{"axis", 0}, {"sorted", 1}});
  return wanted(b, call,
                {gather_slices(b, x, axis, {found.output(1)}), found.output(2), found.output(3)});
}

const Lowering kUnique({"aten._unique", "aten._unique2"}, unique);
const Lowering kUniqueConsecutive({"aten.unique_consecutive"}, unique_consecutive);
const Lowering kUniqueSlices({"aten.unique_dim"}, unique_slices);

}  // namespace
}  // namespace ortbridge
