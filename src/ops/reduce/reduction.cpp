// ATen's reductions.
#include "ops/reduce/reduction.h"

#include <cmath>

#include "ops/registry.h"

namespace ortbridge {
namespace {

using Reduction = Value (*)(Builder&, Value, const Integers&, bool);

bool keeps(const Call& call) { return call.has("keepdim") && call.flag("keepdim"); }

// No dimensions stand for all of them.
Integers axes_of(const Call& call) {
  const Integers axes = call.has("dim") ? call.integers("dim") : Integers();
  return axes.empty() ? all_axes(call.tensor("self")) : axes;
}

// A `dtype` argument applies to the input, before the reduction.
Value operand_of(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  return call.has("dtype") ? b.cast(x, call.dtype("dtype")) : x;
}

Lower plain(Reduction reduction) {
  return [reduction](Builder& b, const Call& call) -> Values {
    return {reduction(b, operand_of(b, call), axes_of(call), keeps(call))};
  };
}

// Unlike other reductions, these take an empty list of dimensions at its word.
Lower logical(Reduction reduction) {
  return [reduction](Builder& b, const Call& call) -> Values {
    const Value x = call.tensor("self");
    return {reduction(b, x, call.has("dim") ? call.integers("dim") : all_axes(x), keeps(call))};
  };
}

Values nansum(Builder& b, const Call& call) {
  Value x = call.tensor("self");
  if (is_float(x.dtype())) x = b.where(b.isnan(x), 0, x);
  if (call.has("dtype")) x = b.cast(x, call.dtype("dtype"));
  return {sum(b, x, axes_of(call), keeps(call))};
}

Value count_nonzero(Builder& b, Value x, const Integers& axes, bool keep) {
  return sum(b, b.cast(x, DType::boolean), axes, keep);
}

Value logsumexp(Builder& b, Value x, const Integers& axes, bool keep) {
  if (!is_float(x.dtype())) x = b.cast(x, DType::float64);
  if (reduced_count(x, axes) == 0) return b.log(sum(b, x, axes, keep));
  const Value top = amax(b, x, axes, true);
  const Value shift = b.where(b.eq(b.abs(top), HUGE_VAL), 0, top);
  const Value total = sum(b, b.exp(x - shift), axes, keep);
  return b.log(total) + b.reshape(shift, total.shape());
}

Values aminmax(Builder& b, const Call& call) {
  return {plain(amin)(b, call)[0], plain(amax)(b, call)[0]};
}

Values extreme_with_index(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Extreme best = extreme(b, x, call.axis("dim", x.rank()), call.is("aten.max"), keeps(call));
  return {best.value, best.index};
}

Values index_of_extreme(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const bool largest = call.is("aten.argmax");
  if (!call.has("dim")) return {extreme(b, b.flatten(x), 0, largest).index};
  return {extreme(b, x, call.axis("dim", x.rank()), largest, keeps(call)).index};
}

Values spread(Builder& b, const Call& call) {
  const double correction = call.has("correction") ? call.real("correction")
                            : call.has("unbiased") ? call.flag("unbiased")
                                                   : 1;
  const Moments found = moments(b, call.tensor("self"), axes_of(call), keeps(call), correction);
  const bool root = call.is("aten.std") || call.is("aten.std_mean");
  Values results{root ? b.sqrt(found.variance) : found.variance, found.mean};
  results.resize(call.result_count());
  return results;
}

Values lower_vector_norm(Builder& b, const Call& call) {
  return {vector_norm(b, operand_of(b, call), call.real("ord"), axes_of(call), keeps(call))};
}

const Lowering kSum({"aten.sum"}, plain(sum));
const Lowering kNansum({"aten.nansum"}, nansum);
const Lowering kProd({"aten.prod"}, plain(prod));
const Lowering kMean({"aten.mean"}, plain(mean));
const Lowering kMax({"aten.amax", "aten.max.default"}, plain(amax));
const Lowering kMin({"aten.amin", "aten.min.default"}, plain(amin));
const Lowering kCountNonzero({"aten.count_nonzero"}, plain(count_nonzero));
const Lowering kLogsumexp({"aten.logsumexp"}, plain(logsumexp));
const Lowering kAny({"aten.any", "aten._is_any_true"}, logical(any));
const Lowering kAll({"aten.all", "aten._is_all_true"}, logical(all));
const Lowering kAminmax({"aten.aminmax"}, aminmax);
const Lowering kExtreme({"aten.max.dim", "aten.min.dim"}, extreme_with_index);
const Lowering kIndexOfExtreme({"aten.argmax", "aten.argmin"}, index_of_extreme);
const Lowering kSpread({"aten.var", "aten.var_mean", "aten.std", "aten.std_mean"}, spread);
const Lowering kVectorNorm({"aten.linalg_vector_norm"}, lower_vector_norm);

}  // namespace

Value vector_norm(Builder& b, Value x, double order, const Integers& axes, bool keep) {
  if (order == 0) return count_nonzero(b, x, axes, keep);
  if (reduced_count(x, axes) == 1) return sum(b, b.abs(x), axes, keep);
  if (order == 2) return b.sqrt(sum_of_squares(b, x, axes, keep));
  if (std::isinf(order)) return (order > 0 ? amax : amin)(b, b.abs(x), axes, keep);
  return b.pow(sum(b, b.pow(b.abs(x), order), axes, keep), 1 / order);
}

}  // namespace ortbridge
