// sort and topk.
#include <cmath>
#include <limits>

#include "ops/definition.h"
#include "ops/index/indexing.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// The first `count` along `axis`, or all of them.
Sorted order(Builder& b, Value x, int axis, const std::optional<Size>& count,
             const Attributes& attributes) {
  if (x.rank() == 0) return {x, b.tensor(0, DType::int64)};
  Values inputs{b.move_axis(x, axis, -1)};
  Shape shape = inputs[0].shape();
  if (count) {
    shape.back() = *count;
    inputs.push_back(b.tensor(*count, DType::int64));
  }
  const Values results = b.fused(count ? FusedName("TopK") : FusedName("Sort"), inputs,
                                 {{x.dtype(), shape}, {DType::int64, shape}}, attributes);
  return {b.move_axis(results[0], -1, axis), b.move_axis(results[1], -1, axis)};
}

// ONNX's TopK puts the lower index first among equals, so it is also a stable sort.
Values order_in_onnx(Builder& b, const Node& node) {
  const Value x = node.input(0);
  Value key = b.cast(x, is_float(x.dtype()) ? DType::float64 : DType::int64);
  if (is_float(x.dtype())) {
    // TopK does not order NaN. It takes the place of infinity, which moves down by one.
    const Value finite = b.where(b.eq(key, HUGE_VAL), std::numeric_limits<double>::max(), key);
    key = b.where(b.isnan(key), HUGE_VAL, finite);
  }
  // TopK divides by the number of rows, and 0 ends the process.
  const Size rows = product(Shape(x.shape().begin(), x.shape().end() - 1));
  const bool may_be_empty = !rows.at_least(1);
  if (may_be_empty) key = b.pad(b.reshape(key, {rows, x.size(-1)}), 0, 0, 1);
  Shape shape = key.shape();
  shape.back() = node.output().size(-1);
  const Node& top = b.graph().add("TopK", {key, b.sizes({shape.back()})},
                                  {{key.dtype(), shape}, {DType::int64, shape}},
                                  {{"largest", node.integer("descending")}});
  Value indices = top.output(1);
  if (may_be_empty) indices = b.reshape(b.slice(indices, 0, 0, rows), node.output().shape());
  return {gather_elements(b, x, -1, indices), indices};
}

Values lower_sort(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const bool descending = call.flag("descending");
  // Eager sorts a long vector of integers by their digits, which is stable unasked.
  const bool by_digits =
      is_integer(x.dtype()) && x.rank() == 1 && !descending && x.numel().at_least(32768);
  const bool stable = by_digits || (call.has("stable") && call.flag("stable"));
  const Sorted sorted = order(b, x, call.axis("dim", x.rank()), std::nullopt,
                              {{"descending", int64_t{descending}}, {"stable", int64_t{stable}}});
  if (call.is("aten.argsort")) return {sorted.indices};
  return {sorted.values, sorted.indices};
}

Values topk(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Sorted best =
      order(b, x, call.axis("dim", x.rank()), call.size("k"),
            {{"descending", call.integer("largest")}, {"sorted", call.integer("sorted")}});
  return {best.values, best.indices};
}

const Define kSortDefinition("Sort", {.standard = order_in_onnx, .has_kernel = always});
const Define kTopKDefinition("TopK", {.standard = order_in_onnx, .has_kernel = always});
const Lowering kSort({"aten.sort", "aten.argsort"}, lower_sort);
const Lowering kTopK({"aten.topk"}, topk);

}  // namespace

Sorted sort(Builder& b, Value x, int axis) {
  return order(b, x, axis, std::nullopt, {{"descending", int64_t{0}}});
}

}  // namespace ortbridge
