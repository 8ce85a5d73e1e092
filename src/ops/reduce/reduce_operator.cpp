// The fused operator Reduce: the functions that make it, and its definition.
#include <algorithm>
#include <limits>
#include <numeric>

#include "ops/definition.h"
#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

Integers sorted_axes(Value x, const Integers& axes) {
  Integers sorted;
  for (const int64_t axis : axes) sorted.push_back(normal_axis(axis, x.rank()));
  std::ranges::sort(sorted);
  unsupported_if(std::ranges::adjacent_find(sorted) != sorted.end(), "a repeated dimension");
  return x.rank() == 0 ? Integers() : sorted;
}

Shape reduced_shape(Value x, const Integers& sorted, bool keep) {
  Shape shape;
  for (int d = 0; d < x.rank(); ++d) {
    const bool reduced = std::ranges::binary_search(sorted, d);
    if (keep || !reduced) shape.push_back(reduced ? Size(1) : x.size(d));
  }
  return shape;
}

Values reduce(Builder& b, const std::string& kind, Value x, const Integers& given, bool keep,
              const std::vector<DType>& results, Attributes attributes = {}) {
  const Integers axes = sorted_axes(x, given);
  Values values;
  if (reduced_count(x, axes) == 1 && results.size() == 1) {
    values = {b.cast(kind == "squares" ? x * x : x, results[0])};
  } else {
    std::vector<Type> types;
    for (const DType dtype : results) types.push_back({dtype, reduced_shape(x, axes, true)});
    attributes.insert({{"kind", kind}, {"axes", axes}});
    values = b.fused("Reduce", {b.widen(x)}, types, attributes);
  }
  for (Value& value : values) value = b.reshape(value, reduced_shape(x, axes, keep));
  return values;
}

DType accumulator(Value x) { return is_float(x.dtype()) ? widened(x.dtype()) : DType::int64; }

// One of ONNX's reductions, which would take an empty list of axes for all of them.
Value onnx_reduce(Builder& b, OpName op, Value x, const Integers& axes) {
  if (axes.empty()) return x;
  return b.onnx(op, {x, b.integers(axes)}, {x.dtype(), reduced_shape(x, axes, true)});
}

// The reduced axes as one, the last.
Value as_lines(Builder& b, Value x, const Integers& axes) {
  Shape shape = reduced_shape(x, axes, false);
  shape.push_back(reduced_count(x, axes));
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    x = b.move_axis(x, static_cast<int>(*axis - (axis - axes.begin())), -1);
  }
  return b.reshape(x, shape);
}

// ONNX Runtime adds in one long chain: a few lanes of it along the last axes, and one otherwise.
Value with_room_to_add(Builder& b, Value x, const Integers& axes) {
  const Size count = reduced_count(x, axes);
  const bool trailing = axes.empty() || axes.front() == x.rank() - std::ssize(axes);
  const bool is_short = count.is_constant() ? count.value() <= (trailing ? 16384 : 1024)
                                            : trailing && axes.size() == 1 && x.rank() > 1;
  return is_short ? x : b.cast(x, DType::float64);
}

// ReduceSum and ReduceProd take integers through double, which rounds them and does not wrap.
Value by_scanning(Builder& b, Value x, const Integers& axes, Value (*scan)(Builder&, Value, int),
                  int64_t start) {
  Value lines = as_lines(b, b.cast(x, DType::int64), axes);
  if (!lines.size(-1).at_least(1)) lines = b.pad(lines, -1, 1, 0, start);
  return b.reshape(b.select(scan(b, lines, -1), -1, lines.size(-1) - 1),
                   reduced_shape(x, axes, true));
}

Value onnx_sum(Builder& b, Value x, const Integers& axes) {
  if (is_float(x.dtype())) return onnx_reduce(b, "ReduceSum", with_room_to_add(b, x, axes), axes);
  return by_scanning(b, x, axes, cumsum, 0);
}

Value onnx_prod(Builder& b, Value x, const Integers& axes) {
  return is_float(x.dtype()) ? onnx_reduce(b, "ReduceProd", x, axes)
                             : by_scanning(b, x, axes, cumprod, 1);
}

Value onnx_mean(Builder& b, Value x, const Integers& axes) {
  const Size count = reduced_count(x, axes);
  // ReduceMean of nothing is 0, not NaN.
  if (!count.at_least(1)) return onnx_sum(b, x, axes) / count;
  return onnx_reduce(b, "ReduceMean", with_room_to_add(b, x, axes), axes);
}

// In a type that ONNX Runtime can compare, and with the same order.
Value comparable(Builder& b, Value x) {
  return size_of(x.dtype()) < 4 ? b.cast(x, DType::int32) : x;
}

Value onnx_any(Builder& b, Value flags, const Integers& axes) {
  return b.gt(onnx_reduce(b, "ReduceMax", b.cast(flags, DType::int32), axes), 0);
}

// A sum of magnitudes is NaN only if a term is.
Value has_nan(Builder& b, Value x, const Integers& axes) {
  return b.isnan(onnx_reduce(b, "ReduceL1", x, axes));
}

Value onnx_index(Builder& b, Value x, int axis, bool largest) {
  const auto search = [&](OpName op, Value values) {
    return b.onnx(op, {comparable(b, values)}, {DType::int64, reduced_shape(x, {axis}, true)},
                  {{"axis", axis}});
  };
  const Value index = search(largest ? OpName("ArgMax") : OpName("ArgMin"), x);
  if (!is_float(x.dtype())) return index;
  return b.where(has_nan(b, x, {axis}), search("ArgMax", b.isnan(x)), index);
}

Value onnx_extreme(Builder& b, Value x, const Integers& axes, bool largest) {
  if (x.dtype() == DType::boolean) return largest ? onnx_any(b, x, axes) : ~onnx_any(b, ~x, axes);
  if (x.dtype() == DType::int64) {
    // ReduceMax and ReduceMin compare large integers wrongly.
    const Value lines = as_lines(b, x, axes);
    const int last = lines.rank() - 1;
    const Value best = gather_elements(b, lines, last, onnx_index(b, lines, last, largest));
    return b.reshape(best, reduced_shape(x, axes, true));
  }
  const Value best =
      onnx_reduce(b, largest ? OpName("ReduceMax") : OpName("ReduceMin"), comparable(b, x), axes);
  if (!is_float(x.dtype())) return best;
  return b.where(has_nan(b, x, axes), std::numeric_limits<double>::quiet_NaN(), best);
}

Values reduce_in_onnx(Builder& b, const Node& node) {
  const Value x = node.input(0);
  const Integers& axes = node.integers("axes");
  const std::string& kind = node.text("kind");
  if (kind == "sum") return {onnx_sum(b, x, axes)};
  if (kind == "mean") return {onnx_mean(b, x, axes)};
  if (kind == "squares") return {onnx_sum(b, x * x, axes)};
  if (kind == "prod") return {onnx_prod(b, x, axes)};
  if (kind == "max" || kind == "min") return {onnx_extreme(b, x, axes, kind == "max")};
  if (kind == "variance") {
    const Value centre = b.cast(onnx_mean(b, x, axes), x.dtype());
    const Value deviation = x - centre;
    const Value squares = onnx_sum(b, deviation * deviation, axes);
    const Value count = b.tensor(reduced_count(x, axes), squares.dtype());
    return {squares / b.max(count - node.real("correction"), 0), centre};
  }
  const int axis = static_cast<int>(axes.at(0));
  const Value index = onnx_index(b, x, axis, kind == "argmax");
  return {gather_elements(b, x, axis, index), index};
}

const Define kReduce("Reduce", {.standard = reduce_in_onnx, .has_kernel = always});

}  // namespace

Integers all_axes(Value x) {
  Integers axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

Size reduced_count(Value x, const Integers& axes) {
  return product(permuted(x.shape(), sorted_axes(x, axes)));
}

Value sum(Builder& b, Value x, const Integers& axes, bool keep) {
  return reduce(b, "sum", x, axes, keep, {accumulator(x)})[0];
}

Value prod(Builder& b, Value x, const Integers& axes, bool keep) {
  return reduce(b, "prod", x, axes, keep, {accumulator(x)})[0];
}

Value mean(Builder& b, Value x, const Integers& axes, bool keep) {
  unsupported_if(!is_float(x.dtype()), "the mean of integers");
  return reduce(b, "mean", x, axes, keep, {accumulator(x)})[0];
}

Value sum_of_squares(Builder& b, Value x, const Integers& axes, bool keep) {
  return reduce(b, "squares", x, axes, keep, {accumulator(x)})[0];
}

Value amax(Builder& b, Value x, const Integers& axes, bool keep) {
  return reduce(b, "max", x, axes, keep, {widened(x.dtype())})[0];
}

Value amin(Builder& b, Value x, const Integers& axes, bool keep) {
  return reduce(b, "min", x, axes, keep, {widened(x.dtype())})[0];
}

Value any(Builder& b, Value x, const Integers& axes, bool keep) {
  return amax(b, b.cast(x, DType::boolean), axes, keep);
}

Value all(Builder& b, Value x, const Integers& axes, bool keep) {
  return amin(b, b.cast(x, DType::boolean), axes, keep);
}

Moments moments(Builder& b, Value x, const Integers& axes, bool keep, double correction) {
  unsupported_if(!is_float(x.dtype()), "the variance of integers");
  const Values values = reduce(b, "variance", x, axes, keep, {accumulator(x), accumulator(x)},
                               {{"correction", correction}});
  return {values[0], values[1]};
}

Extreme extreme(Builder& b, Value x, int axis, bool largest, bool keep) {
  if (x.rank() == 0) return {b.widen(x), b.tensor(0, DType::int64)};
  const Values values =
      reduce(b, largest ? "argmax" : "argmin", x, {axis}, keep, {widened(x.dtype()), DType::int64});
  return {values[0], values[1]};
}

}  // namespace ortbridge
