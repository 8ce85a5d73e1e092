// Order statistics and histograms.
#include <cmath>

#include "ops/index/indexing.h"
#include "ops/index/search.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// The operand with the axis in question last.
Value rows(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  if (!call.has("dim") || x.rank() == 0) return b.flatten(x);
  return b.move_axis(x, call.axis("dim", x.rank()), x.rank() - 1);
}

// The element of each row that has the given place in ascending order, and its index.
Values ranked(Builder& b, const Call& call, Value x, Value place) {
  const Sorted sorted = sort(b, x, x.rank() - 1);
  Shape shape = x.shape();
  shape.back() = 1;
  Values results{sorted.values, sorted.indices};
  results.resize(call.result_count());
  for (Value& result : results) {
    result = gather_elements(b, result, x.rank() - 1, b.expand(place, shape));
    result = b.reshape(result, call.result().shape);
  }
  return results;
}

Values kthvalue(Builder& b, const Call& call) {
  const Value x = rows(b, call);
  unsupported_if(x.dtype() != DType::float32 && x.dtype() != DType::float64,
                 "a dtype with many ties, which eager breaks in its own way");
  return ranked(b, call, x, b.tensor(call.size("k") - 1, DType::int64));
}

Values median(Builder& b, const Call& call) {
  const Value x = rows(b, call);
  unsupported_if(x.size(-1) == 0, "an empty tensor");
  // NaN sorts last, so the count of numbers is also the place of the first NaN.
  const Value numbers = sum(b, b.eq(x, x), {-1}, true);
  const Value middle = b.max(numbers - 1, 0) / 2;
  if (call.is("aten.nanmedian")) return ranked(b, call, x, middle);
  return ranked(b, call, x, b.where(b.lt(numbers, x.size(-1)), numbers, middle));
}

// The least of the commonest values. Its index is the last of its run after an unstable sort.
Values mode(Builder& b, const Call& call) {
  const Value x = rows(b, call);
  const Values sorted = b.fused("Sort", {x}, {x.type(), {DType::int64, x.shape()}},
                                {{"descending", int64_t{0}}, {"stable", int64_t{0}}});
  const Value keys = is_float(x.dtype()) ? b.widen(sorted[0]) : b.cast(sorted[0], DType::int64);
  const Value equals_before = b.iota(x.size(-1)) - search_sorted(b, keys, keys, false);
  const Value place = extreme(b, b.where(b.isnan(keys), 0, equals_before), -1, true, true).index;
  Values results;
  for (const Value one : sorted) {
    results.push_back(b.reshape(gather_elements(b, one, x.rank() - 1, place), call.result().shape));
  }
  return results;
}

// The weight in each bin. Elements that are not `inside` go to one more bin, which is dropped.
Value tally(Builder& b, Value bin, Value inside, Value weights, const Size& bins) {
  const Value totals =
      scatter_elements(b, b.zeros({weights.dtype(), {bins + 1}}), 0, b.where(inside, bin, bins),
                       b.expand(weights, bin.shape()), "add");
  return b.slice(totals, 0, 0, bins);
}

struct Range {
  Value low, high;
};

// The given range or else that of the data, widened by `margin` if it is a single point.
Range range_of(Builder& b, Value x, const std::vector<double>& given, double margin) {
  Range range{b.tensor(0, x.dtype()), b.tensor(margin == 1 ? 0 : 1, x.dtype())};
  if (!given.empty()) {
    range = {b.tensor(given.at(0), x.dtype()), b.tensor(given.at(1), x.dtype())};
  } else if (x.numel() != 0) {
    range = {amin(b, x, {0}), amax(b, x, {0})};
  }
  const std::optional<double> low = range.low.scalar(), high = range.high.scalar();
  if (!low || !high || !std::isfinite(*high - *low) || *low > *high) {
    b.check(b.eq(range.low * 0 + range.high * 0, 0) & b.le(range.low, range.high),
            "the range of a histogram must be finite and in order");
  }
  const Value pad = b.cast(b.eq(range.low, range.high), x.dtype()) * margin;
  return {range.low - pad, range.high + pad};
}

Value samples(Builder& b, const Call& call) {
  const Value x = b.flatten(call.tensor("self"));
  // Only on a GPU does eager count integers, such as the experts that tokens are sent to.
  if (b.target().has_cuda_kernels() && is_integer(x.dtype())) return b.cast(x, DType::float64);
  unsupported_if(x.dtype() != DType::float32 && x.dtype() != DType::float64, "this dtype");
  return x;
}

Values histc(Builder& b, const Call& call) {
  const Value x = samples(b, call);
  std::vector<double> given{call.real("min"), call.real("max")};
  if (given[0] == given[1] && x.numel() != 0) given.clear();
  const auto [low, high] = range_of(b, x, given, 1);
  const int64_t bins = call.integer("bins");
  const Value bin = b.min(b.cast((x - low) * bins / (high - low), DType::int64), bins - 1);
  return {tally(b, bin, b.ge(x, low) & b.le(x, high), b.tensor(1, DType::int64), bins)};
}

Value even_edges(Builder& b, const Range& range, int64_t bins) {
  const Value place = b.iota(bins + 1);
  // Eager counts from the nearer end and rounds once.
  const Value step = b.cast((range.high - range.low) / bins, DType::float64);
  const Value edges = b.where(b.lt(place, (bins + 1) / 2), range.low + step * place,
                              range.high - step * (bins - place));
  return b.cast(edges, range.low.dtype());
}

// `columns` holds one coordinate of all points, and `edges` the bins' edges, for each axis.
Value counts_in_bins(Builder& b, const Call& call, const Values& columns, const Values& edges) {
  Shape shape;
  Value bin, inside;
  for (size_t d = 0; d < columns.size(); ++d) {
    const Value x = columns[d];
    const Size bins = edges.at(d).size(0) - 1;
    const Value fits = b.ge(x, b.select(edges[d], 0, 0)) & b.le(x, b.select(edges[d], 0, bins));
    const Value place = b.min(search_sorted(b, edges[d], x, true), bins) - 1;
    bin = bin ? bin * bins + place : place;
    inside = inside ? inside & fits : fits;
    shape.push_back(bins);
  }
  const Value weights =
      call.has("weight") ? b.flatten(call.tensor("weight")) : b.tensor(1, DType::int64);
  const Value counts = b.cast(tally(b, bin, inside, weights, product(shape)), columns[0].dtype());
  if (!call.flag("density")) return b.reshape(counts, shape);
  Value density = b.reshape(counts / sum(b, counts, {0}), shape);
  for (size_t d = 0; d < shape.size(); ++d) {
    Shape along(shape.size(), 1);
    along[d] = shape[d];
    const Value widths = b.slice(edges[d], 0, 1, shape[d]) - b.slice(edges[d], 0, 0, shape[d]);
    density = density / b.reshape(widths, along);
  }
  return density;
}

Values histogram(Builder& b, const Call& call) {
  const Value x = samples(b, call);
  const Value edges =
      call.is_tensor("bins")
          ? call.tensor("bins")
          : even_edges(b, range_of(b, x, call.reals("range"), 0.5), call.integer("bins"));
  return {counts_in_bins(b, call, {x}, {edges}), edges};
}

Values coordinates(Builder& b, const Call& call) {
  const Size& axes = call.tensor("self").size(-1);
  unsupported_if(!axes.is_constant() || axes == 0, "points with no fixed number of coordinates");
  const Shape& shape = call.tensor("self").shape();
  const Value points =
      b.reshape(samples(b, call), {product(Shape(shape.begin(), shape.end() - 1)), axes});
  Values columns;
  for (int64_t d = 0; d < axes.constant_part(); ++d) columns.push_back(b.select(points, 1, d));
  return columns;
}

Values edges_by_axis(Builder& b, const Call& call) {
  const Values columns = coordinates(b, call);
  const std::vector<double> ranges = call.reals("range");
  const Integers bins = call.integers("bins");
  unsupported_if(
      bins.size() != columns.size() || (!ranges.empty() && ranges.size() != 2 * bins.size()),
      "bins or ranges that do not match the points");
  Values edges;
  for (size_t d = 0; d < columns.size(); ++d) {
    std::vector<double> given;
    if (!ranges.empty()) given = {ranges[2 * d], ranges[2 * d + 1]};
    edges.push_back(even_edges(b, range_of(b, columns[d], given, 0.5), bins[d]));
  }
  return edges;
}

Values histogramdd(Builder& b, const Call& call) {
  const Values columns = coordinates(b, call);
  const Values edges =
      call.is("aten._histogramdd_from_bin_cts") ? edges_by_axis(b, call) : call.tensors("bins");
  unsupported_if(edges.size() != columns.size(), "bins that do not match the points");
  return {counts_in_bins(b, call, columns, edges)};
}

const Lowering kKthValue({"aten.kthvalue"}, kthvalue);
const Lowering kMedian({"aten.median", "aten.nanmedian"}, median);
const Lowering kMode({"aten.mode"}, mode);
const Lowering kHistc({"aten.histc"}, histc);
const Lowering kHistogram({"aten.histogram"}, histogram);
const Lowering kBinEdges({"aten._histogramdd_bin_edges"}, edges_by_axis);
const Lowering kHistogramdd({"aten._histogramdd_from_bin_cts",
                             "aten._histogramdd_from_bin_tensors"},
                            histogramdd);

}  // namespace
}  // namespace ortbridge
