// EmbeddingBag and its gradients.
#include <cmath>

#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

constexpr int64_t kMean = 1, kMax = 2;

// Which bag each index goes to. Padding, and what lies past the last bag, goes to one more bag.
struct Bags {
  Bags(Builder& b, const Call& call, const Size& count)
      : count(count), indices(b.cast(call.tensor("indices"), DType::int64)) {
    const Value offsets = call.tensor("offsets");
    unsupported_if(indices.rank() != 1 || !offsets.size(0).at_least(1), "these offsets");
    of_index = segment_of_each(b, b.slice(offsets, 0, 1, offsets.size(0) - 1), indices.size(0));
    const int64_t padding = call.integer("padding_idx");
    counted = padding < 0 ? of_index : b.where(b.eq(indices, padding), count, of_index);
    has_spare = padding >= 0 || offsets.size(0) != count;
  }

  Value total(Builder& b, Value values) const {
    return b.slice(sum_into_rows(b, values, counted, count + int64_t{has_spare}), 0, 0, count);
  }
  Value sizes(Builder& b) const { return total(b, b.full(indices.shape(), 1, DType::int64)); }
  // The row of each index's bag, or zeros.
  Value spread(Builder& b, Value rows) const {
    return gather_slices(b, has_spare ? b.pad(rows, 0, 0, 1) : rows, 0, {counted});
  }

  Size count;
  Value indices, of_index, counted;
  bool has_spare;
};

Value weighted(Builder& b, const Call& call, Value rows) {
  const Value weights = call.tensor("per_sample_weights");
  return weights ? rows * b.unsqueeze(weights, 1) : rows;
}

Value averaged(Builder& b, Value totals, Value sizes) {
  return totals / b.unsqueeze(b.max(sizes, 1), 1);
}

// The first row that holds each bag's largest value, column by column, and that row's index.
Values largest_in_bags(Builder& b, const Bags& bags, Value rows) {
  const Size& length = rows.size(0);
  const Shape shape{bags.count + 1, rows.size(1)};
  // Eager keeps a NaN that comes first in its bag, and passes over any other.
  const Value starts = scatter_slices(b, b.full({bags.count + 1}, length, DType::int64), 0,
                                      {bags.counted}, b.iota(length), "min");
  const Value is_later = b.ne(gather_slices(b, starts, 0, {bags.counted}), b.iota(length));
  const Value keys = b.where(b.isnan(rows) & b.unsqueeze(is_later, 1), -HUGE_VAL, rows);
  const Value top =
      scatter_slices(b, b.full(shape, -HUGE_VAL, rows.dtype()), 0, {bags.counted}, keys, "max");
  const Value wins = b.eq(keys, gather_slices(b, top, 0, {bags.counted})) | b.isnan(keys);
  const Value places = b.where(wins, b.iota(length, 0, 2), length);
  Value first =
      scatter_slices(b, b.full(shape, length, DType::int64), 0, {bags.counted}, places, "min");
  first = b.slice(first, 0, 0, bags.count);
  return {gather_elements(b, b.pad(rows, 0, 0, 1), 0, first),
          gather_slices(b, b.pad(bags.indices, 0, 0, 1), 0, {first})};
}

Values embedding_bag(Builder& b, const Call& call) {
  const Bags bags(b, call, call.result().shape[0]);
  const int64_t mode = call.integer("mode");
  b.check(b.eq(b.select(call.tensor("offsets"), 0, 0), 0), "offsets[0] has to be 0");
  b.check(b.le(call.tensor("offsets"), bags.indices.size(0)), "an offset lies past the last index");
  const Value rows = b.widen(gather_slices(b, call.tensor("weight"), 0, {bags.indices}));
  const Value sizes = bags.sizes(b);
  Values results{{}, bags.of_index, sizes, sizes};
  if (mode == kMax) {
    const Values largest = largest_in_bags(b, bags, rows);
    results[0] = largest[0];
    results[3] = largest[1];
  } else {
    const Value totals = bags.total(b, weighted(b, call, rows));
    results[0] = mode == kMean ? averaged(b, totals, sizes) : totals;
  }
  // PyTorch gives the results that its gradient will not read whatever shape is convenient.
  for (size_t i = 1; i < results.size(); ++i) {
    if (results[i].shape() != call.result(i).shape) results[i] = b.zeros(call.result(i));
  }
  return results;
}

Values embedding_bag_backward(Builder& b, const Call& call) {
  unsupported_if(call.flag("sparse") || call.flag("scale_grad_by_freq"),
                 "sparse or scaled gradients");
  Value grad = b.widen(call.tensor("grad"));
  const Bags bags(b, call, grad.size(0));
  const int64_t mode = call.integer("mode");
  if (mode == kMax) {
    grad = b.where(b.unsqueeze(b.gt(bags.sizes(b), 0), 1), grad, 0);
    const Value zeros = b.zeros({grad.dtype(), call.result().shape});
    return {scatter_elements(b, zeros, 0, call.tensor("maximum_indices"), grad, "add")};
  }
  if (mode == kMean) grad = averaged(b, grad, bags.sizes(b));
  return {sum_into_rows(b, weighted(b, call, bags.spread(b, grad)), bags.indices,
                        call.size("num_weights"))};
}

Values sample_weights_backward(Builder& b, const Call& call) {
  const Value grad = call.tensor("grad");
  const Bags bags(b, call, grad.size(0));
  const Value rows = gather_slices(b, call.tensor("weight"), 0, {bags.indices});
  return {sum(b, bags.spread(b, grad) * rows, {1})};
}

const Lowering kForward({"aten._embedding_bag", "aten._embedding_bag_forward_only"}, embedding_bag);
const Lowering kBackward({"aten._embedding_bag_backward"}, embedding_bag_backward);
const Lowering kSampleWeightsBackward({"aten._embedding_bag_per_sample_weights_backward"},
                                      sample_weights_backward);

}  // namespace
}  // namespace ortbridge
