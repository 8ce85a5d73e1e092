// Activation functions and their gradients.
#include "ops/promotion.h"

namespace ortbridge {
namespace {

// `x` is the first argument.
Lower forward(Value (*function)(Builder&, const Call&, Value x)) {
  return [function](Builder& b, const Call& call) -> Values {
    return {function(b, call, promoted(b, call, call.name_at(0)))};
  };
}

// `x` is what the forward pass saved: the first tensor after the gradient.
Lower backward(Value (*function)(Builder&, const Call&, Value grad, Value x)) {
  return [function](Builder& b, const Call& call) -> Values {
    const std::string saved = call.has("self_or_result") ? "self_or_result" : call.name_at(1);
    return {function(b, call, promoted(b, call, call.name_at(0)), promoted(b, call, saved))};
  };
}

const Lowering kRelu({"aten.relu"}, unary([](Builder& b, Value x) { return b.max(x, 0); }));

Value threshold(Builder& b, const Call& call, Value x) {
  return b.where(b.le(x, parameter(call, "threshold")), parameter(call, "value"), x);
}
Value threshold_backward(Builder& b, const Call& call, Value grad, Value x) {
  return b.where(b.le(x, parameter(call, "threshold")), 0, grad);
}
const Lowering kThreshold({"aten.threshold"}, forward(threshold));
const Lowering kThresholdBackward({"aten.threshold_backward"}, backward(threshold_backward));

bool by_tanh(const Call& call) {
  const std::string& form = call.text("approximate");
  unsupported_if(form != "tanh" && form != "none", "this approximation");
  return form == "tanh";
}
Value gelu(Builder& b, const Call& call, Value x) {
  return by_tanh(call) ? b.gelu_tanh(x) : b.gelu(x);
}
Value gelu_backward(Builder& b, const Call& call, Value grad, Value x) {
  return grad * (by_tanh(call) ? b.gelu_tanh_slope(x) : b.gelu_slope(x));
}
const Lowering kGelu({"aten.gelu"}, forward(gelu));
const Lowering kGeluBackward({"aten.gelu_backward"}, backward(gelu_backward));

Value silu_backward(Builder& b, Value grad, Value x) {
  const Value gate = b.sigmoid(x);
  return grad * gate * (x * (1 - gate) + 1);
}
const Lowering kSilu({"aten.silu"}, unary([](Builder& b, Value x) { return x * b.sigmoid(x); }));
const Lowering kSiluBackward({"aten.silu_backward"}, binary(silu_backward));

const Lowering kSigmoidBackward({"aten.sigmoid_backward"},
                                binary([](Builder&, Value grad, Value y) {
                                  return grad * (1 - y) * y;
                                }));
const Lowering kTanhBackward({"aten.tanh_backward"}, binary([](Builder&, Value grad, Value y) {
                               return grad * (1 - y * y);
                             }));

Value leaky_relu_backward(Builder& b, const Call& call, Value grad, Value x) {
  return b.where(b.gt(x, 0), grad, grad * parameter(call, "negative_slope"));
}
Value leaky_relu(Builder& b, const Call& call, Value x) {
  return leaky_relu_backward(b, call, x, x);
}
const Lowering kLeakyRelu({"aten.leaky_relu"}, forward(leaky_relu));
const Lowering kLeakyReluBackward({"aten.leaky_relu_backward"}, backward(leaky_relu_backward));

Values prelu_backward(Builder& b, const Call& call) {
  const Value grad = promoted(b, call, "grad_output");
  const Value x = promoted(b, call, "self");
  const Value positive = b.gt(x, 0);
  return {b.where(positive, grad, grad * promoted(b, call, "weight")),
          b.where(positive, 0, x * grad)};
}
const Lowering kPrelu({"aten._prelu_kernel"}, binary([](Builder& b, Value x, Value slope) {
                        return b.where(b.gt(x, 0), x, x * slope);
                      }));
const Lowering kPreluBackward({"aten._prelu_kernel_backward"}, prelu_backward);

Value elu(Builder& b, const Call& call, Value x) {
  const double alpha = call.real("alpha");
  const bool continuous = call.is("aten.celu");
  unsupported_if(continuous && alpha == 0, "an alpha of 0");
  const double scale = continuous ? 1 : call.real("scale");
  const double input_scale = continuous ? 1 / alpha : call.real("input_scale");
  return b.where(b.gt(x, 0), x * scale, b.expm1(x * input_scale) * (alpha * scale));
}
Value elu_backward(Builder& b, const Call& call, Value grad, Value x) {
  const double scale = call.real("scale");
  const double input_scale = call.real("input_scale");
  const double depth = call.real("alpha") * scale;
  const Value curve = call.flag("is_result") ? x + depth : b.exp(x * input_scale) * depth;
  return b.where(b.le(x, 0), grad * input_scale * curve, grad * scale);
}
const Lowering kElu({"aten.elu", "aten.celu"}, forward(elu));
const Lowering kEluBackward({"aten.elu_backward"}, backward(elu_backward));

Value hardtanh(Builder& b, const Call& call, Value x) {
  unsupported_if(
      x.dtype() == DType::uint8 && (call.real("min_val") < 0 || call.real("max_val") < 0),
      "negative limits of an unsigned type");
  return b.clamp(x, promoted(b, call, "min_val"), promoted(b, call, "max_val"));
}
Value hardtanh_backward(Builder& b, const Call& call, Value grad, Value x) {
  return b.where(b.le(x, parameter(call, "min_val")) | b.ge(x, parameter(call, "max_val")), 0,
                 grad);
}
const Lowering kHardtanh({"aten.hardtanh"}, forward(hardtanh));
const Lowering kHardtanhBackward({"aten.hardtanh_backward"}, backward(hardtanh_backward));

Value hardsigmoid(Builder& b, Value x) { return b.clamp(x + 3, 0, 6) / 6; }
Value hardsigmoid_backward(Builder& b, Value grad, Value x) {
  return b.where(b.lt(b.abs(x), 3), grad * (1.0 / 6), 0);
}
const Lowering kHardsigmoid({"aten.hardsigmoid"}, unary(hardsigmoid));
const Lowering kHardsigmoidBackward({"aten.hardsigmoid_backward"}, binary(hardsigmoid_backward));

Value hardswish(Builder& b, Value x) { return x * b.clamp(x + 3, 0, 6) / 6; }
Value hardswish_backward(Builder& b, Value grad, Value x) {
  return b.where(b.le(x, -3), 0, b.where(b.lt(x, 3), grad * (x / 3 + 0.5), grad));
}
const Lowering kHardswish({"aten.hardswish"}, unary(hardswish));
const Lowering kHardswishBackward({"aten.hardswish_backward"}, binary(hardswish_backward));

// Past the threshold PyTorch returns x itself.
Value softplus(Builder& b, const Call& call, Value x) {
  const Value beta = parameter(call, "beta");
  const Value scaled = x * beta;
  return b.where(b.gt(scaled, parameter(call, "threshold")), x, b.log1p(b.exp(scaled)) / beta);
}
Value softplus_backward(Builder& b, const Call& call, Value grad, Value x) {
  const Value scaled = x * parameter(call, "beta");
  return b.where(b.gt(scaled, parameter(call, "threshold")), grad, grad * b.sigmoid(scaled));
}
const Lowering kSoftplus({"aten.softplus"}, forward(softplus));
const Lowering kSoftplusBackward({"aten.softplus_backward"}, backward(softplus_backward));

Value mish_gate(Builder& b, Value x) { return b.tanh(b.log1p(b.exp(x))); }
Value mish_backward(Builder& b, Value grad, Value x) {
  const Value gate = mish_gate(b, x);
  return grad * (gate + x * b.sigmoid(x) * (1 - gate * gate));
}
const Lowering kMish({"aten.mish"}, unary([](Builder& b, Value x) { return x * mish_gate(b, x); }));
const Lowering kMishBackward({"aten.mish_backward"}, binary(mish_backward));

Values log_sigmoid(Builder& b, const Call& call) {
  const Value x = promoted(b, call, "self");
  const Value small = b.exp(-b.abs(x));
  // The second result is a buffer for eager's gradient, which is empty on some devices.
  const bool has_buffer = call.result(1).shape == x.shape();
  return {b.min(x, 0) - b.log1p(small), has_buffer ? small : b.zeros(call.result(1))};
}
const Lowering kLogSigmoid({"aten.log_sigmoid_forward"}, log_sigmoid);
const Lowering kLogSigmoidBackward({"aten.log_sigmoid_backward"},
                                   binary([](Builder& b, Value grad, Value x) {
                                     return grad * b.sigmoid(-x);
                                   }));

Value shrink_backward(Builder& b, const Call& call, Value grad, Value x) {
  return b.where(b.le(b.abs(x), promoted(b, call, "lambd")), 0, grad);
}
Value hardshrink(Builder& b, const Call& call, Value x) { return shrink_backward(b, call, x, x); }
Value softshrink(Builder& b, const Call& call, Value x) {
  unsupported_if(!(call.real("lambd") >= 0), "a negative lambda");
  const Value width = parameter(call, "lambd");
  return b.where(b.le(b.abs(x), width), 0, x - b.copysign(width, x));
}
const Lowering kHardshrink({"aten.hardshrink"}, forward(hardshrink));
const Lowering kSoftshrink({"aten.softshrink"}, forward(softshrink));
const Lowering kShrinkBackward({"aten.hardshrink_backward", "aten.softshrink_backward"},
                               backward(shrink_backward));

Value half_of(Builder& b, const Call& call, Value x, int which) {
  const int axis = call.axis("dim", x.rank());
  const Size length = floor_div(x.size(axis), 2);
  return b.slice(x, axis, length * which, length);
}
Value glu(Builder& b, const Call& call, Value x) {
  return half_of(b, call, x, 0) * b.sigmoid(half_of(b, call, x, 1));
}
Value glu_backward(Builder& b, const Call& call, Value grad, Value x) {
  const Value gate = b.sigmoid(half_of(b, call, x, 1));
  const Value gated = grad * gate;
  return b.concat({gated, gated * (1 - gate) * half_of(b, call, x, 0)}, call.axis("dim", x.rank()));
}
const Lowering kGlu({"aten.glu"}, forward(glu));
const Lowering kGluBackward({"aten.glu_backward"}, backward(glu_backward));

}  // namespace
}  // namespace ortbridge
