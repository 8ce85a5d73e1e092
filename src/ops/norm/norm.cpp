// ATen's layer, RMS and group normalization.
#include "ops/norm/norm.h"

#include <limits>

#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// Gives a call's tensors in the dtype of the arithmetic, with the normalized axes as one.
class RowOperands {
 public:
  RowOperands(Builder& b, const Call& call) : b_(b), call_(call) {
    const Value x = call.tensor("input");
    const Shape normalized = call.sizes("normalized_shape");
    unsupported_if(normalized.empty() || normalized.size() > x.rank(), "this normalized shape");
    unsupported_if(!is_float(x.dtype()), "integers");
    dtype_ = widened(x.dtype());
    leading_.assign(x.shape().begin(), x.shape().end() - std::ssize(normalized));
    length_ = product(Shape(x.shape().end() - std::ssize(normalized), x.shape().end()));
  }

  Value rows(const char* name) const { return shaped(name, leading_, length_); }
  Value statistic(const char* name) const { return shaped(name, leading_, 1); }
  Value parameter(const char* name) const { return shaped(name, {}, length_); }

 private:
  Value shaped(const char* name, Shape shape, const Size& last) const {
    shape.push_back(last);
    return call_.has(name) ? b_.reshape(b_.cast(call_.tensor(name), dtype_), shape) : Value();
  }

  Builder& b_;
  const Call& call_;
  DType dtype_;
  Shape leading_;
  Size length_;
};

Values as_results(Builder& b, const Call& call, Values values) {
  values.resize(call.result_count());
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = call.has_result(i) ? b.reshape(values[i], call.result(i).shape) : Value();
  }
  return values;
}

double epsilon_of(const Call& call) {
  if (call.has("eps")) return call.real("eps");
  return call.result().dtype == DType::float64 ? std::numeric_limits<double>::epsilon()
                                               : std::numeric_limits<float>::epsilon();
}

Values normalize(Builder& b, const Call& call) {
  const RowOperands in(b, call);
  const Norm norm{call.is("aten.native_layer_norm"), epsilon_of(call), in.rows("input"),
                  in.parameter("weight"), in.parameter("bias")};
  return as_results(b, call, norm.build(b, true).present());
}

Values normalize_backward(Builder& b, const Call& call) {
  const RowOperands in(b, call);
  const NormGrad grad{.dy = in.rows("grad_out"),
                      .x = in.rows("input"),
                      .mean = in.statistic("mean"),
                      .rstd = in.statistic("rstd"),
                      .weight = in.parameter("weight"),
                      .weight_grad = call.has_result(1),
                      .bias_grad = call.result_count() > 2 && call.has_result(2)};
  const NormGrad::Results results = grad.build(b);
  return as_results(b, call, {results.dx, results.dweight, results.dbias});
}

// Group normalization sees [batch, group, channel in the group, position]. That is a view of
// channels-last input too, so it is made of reductions and elementwise steps, which take any order.
class Groups {
 public:
  Groups(Builder& b, const Call& call) : b_(b), call_(call) {
    const Size groups = call.size("group");
    shape_ = {call.size("N"), groups, floor_div(call.size("C"), groups), call.size("HxW")};
  }

  Value whole(const char* name) const { return shaped(name, shape_); }
  Value statistic(const char* name) const { return shaped(name, {shape_[0], shape_[1], 1, 1}); }
  Value parameter(const char* name, double absent) const {
    return call_.has(name) ? shaped(name, {shape_[1], shape_[2], 1})
                           : b_.tensor(absent, DType::float32);
  }

 private:
  Value shaped(const char* name, const Shape& shape) const {
    return b_.reshape(b_.widen(call_.tensor(name)), shape);
  }

  Builder& b_;
  const Call& call_;
  Shape shape_;
};

Values group_norm(Builder& b, const Call& call) {
  const Groups in(b, call);
  const Value x = in.whole("input");
  const Moments found = moments(b, x, {2, 3}, true);
  const Value rstd = b.rsqrt(found.variance + call.real("eps"));
  const Value y = (x - found.mean) * (rstd * in.parameter("weight", 1)) + in.parameter("bias", 0);
  return as_results(b, call, {y, found.mean, rstd});
}

Values group_norm_backward(Builder& b, const Call& call) {
  const Groups in(b, call);
  const Value dy = in.whole("grad_out"), weight = in.parameter("weight", 1);
  const Value rstd = in.statistic("rstd"), centred = in.whole("input") - in.statistic("mean");
  const Value dbias = sum(b, dy, {3}, true), dweight = sum(b, dy * centred, {3}, true) * rstd;
  const Size count = reduced_count(dy, {2, 3});
  const Value level = sum(b, dbias * weight, {2}, true) * rstd / count;
  const Value slope = sum(b, dweight * weight, {2}, true) * rstd * rstd / count;
  return as_results(
      b, call,
      {dy * (weight * rstd) - centred * slope - level, sum(b, dweight, {0}), sum(b, dbias, {0})});
}

const Lowering kNorm({"aten.native_layer_norm", "aten._fused_rms_norm"}, normalize);
const Lowering kNormBackward({"aten.native_layer_norm_backward", "aten._fused_rms_norm_backward"},
                             normalize_backward);
const Lowering kGroupNorm({"aten.native_group_norm"}, group_norm);
const Lowering kGroupNormBackward({"aten.native_group_norm_backward"}, group_norm_backward);

}  // namespace
}  // namespace ortbridge
