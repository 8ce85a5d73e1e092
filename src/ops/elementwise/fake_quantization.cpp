// The rounding of quantization-aware training, and the two halves of it that PT2E's graphs hold.
// With stored scales, a portable graph gets QuantizeLinear and DequantizeLinear, from which a
// runtime makes integer kernels.
#include "ops/registry.h"

namespace ortbridge {
namespace {

// Scales and zero points are one for the tensor, or one for each place along an axis.
class Grid {
 public:
  Grid(Builder& b, const Call& call, Value x) : b_(b), rank_(x.rank()) {
    const bool has_plurals = call.has("scales");
    if (call.has("axis")) axis_ = call.axis("axis", x.rank());
    const auto shaped = [&](Value value) { return axis_ ? value : b.reshape(value, {}); };
    scale_ = shaped(call.operand(has_plurals ? "scales" : "scale", DType::float32));
    const char* zero = has_plurals ? "zero_points" : "zero_point";
    unsupported_if(call.is_tensor(zero) && is_float(call.tensor(zero).dtype()),
                   "zero points that are no integers");
    zero_ = call.has(zero) ? shaped(call.operand(zero, DType::int64))
                           : b.zeros({DType::int64, scale_.shape()});
    low_ = call.integer("quant_min");
    high_ = call.integer("quant_max");
  }

  // The 8-bit type that holds the levels, if ONNX's operators should do the work.
  std::optional<DType> stored_type(DType real) const {
    if (b_.target().has_our_kernels() || real != DType::float32 || !scale_.frozen() ||
        !zero_.frozen()) {
      return std::nullopt;
    }
    if (low_ >= 0 && high_ <= 255) return DType::uint8;
    return low_ >= -128 && high_ <= 127 ? std::optional(DType::int8) : std::nullopt;
  }

  // Not yet clamped. PyTorch multiplies by the inverse of the scale.
  Value level(Value x) const { return b_.round(x * (1 / spread(scale_))) + spread(zero_); }
  Value clamped(Value level) const { return b_.clamp(level, low_, high_); }
  Value contains(Value level) const { return b_.ge(level, low_) & b_.le(level, high_); }
  Value real(Value level) const { return (level - spread(zero_)) * spread(scale_); }
  // Fake quantization takes a NaN to the lowest level.
  Value nearest(Value x) const { return real(b_.where(b_.isnan(x), low_, clamped(level(x)))); }

  Value onnx_quantize(Value x, DType dtype) const {
    if (high_ - low_ != 255) {
      x = b_.clamp(x, real(b_.tensor(low_, x.dtype())), real(b_.tensor(high_, x.dtype())));
    }
    return onnx("QuantizeLinear", x, dtype, dtype);
  }
  Value onnx_dequantize(Value levels) const {
    return onnx("DequantizeLinear", levels, levels.dtype(), DType::float32);
  }

 private:
  Value spread(Value values) const {
    Shape shape(axis_ ? rank_ : 0, 1);
    if (axis_) shape[*axis_] = values.numel();
    return b_.cast(b_.reshape(values, shape), DType::float32);
  }

  Value onnx(OpName op, Value x, DType levels, DType result) const {
    Attributes attributes;
    if (axis_) attributes["axis"] = *axis_;
    return b_.onnx(op, {x, scale_, b_.cast(zero_, levels)}, {result, x.shape()}, attributes);
  }

  Builder& b_;
  int rank_;
  std::optional<int> axis_;
  Value scale_, zero_;
  int64_t low_, high_;
};

// The second result says where the gradient passes.
Values fake_quantize(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  unsupported_if(!is_float(x.dtype()), "integers");
  const Grid grid(b, call, x);
  const std::optional<DType> stored = grid.stored_type(x.dtype());
  const Value y = stored ? grid.onnx_dequantize(grid.onnx_quantize(x, *stored)) : grid.nearest(x);
  const Value passes = grid.contains(grid.level(x));
  if (!call.has("fake_quant_enabled") || call.tensor("fake_quant_enabled").scalar() == 1.0) {
    return {y, passes};
  }
  const Value enabled = b.ne(b.reshape(call.tensor("fake_quant_enabled"), {}), 0);
  return {b.where(enabled, y, x), passes | ~enabled};
}

Values quantize(Builder& b, const Call& call) {
  const Value x = call.tensor("input");
  const Grid grid(b, call, x);
  const DType dtype = call.result().dtype;
  return {grid.stored_type(x.dtype()) == dtype ? grid.onnx_quantize(x, dtype)
                                               : grid.clamped(grid.level(x))};
}

Values dequantize(Builder& b, const Call& call) {
  const Value levels = call.tensor("input");
  const Grid grid(b, call, levels);
  return {grid.stored_type(call.result().dtype) == levels.dtype()
              ? grid.onnx_dequantize(levels)
              : grid.real(b.cast(levels, DType::float32))};
}

const Lowering kFakeQuantize({"aten.fake_quantize_per_tensor_affine_cachemask",
                              "aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
                              "aten.fake_quantize_per_channel_affine_cachemask"},
                             fake_quantize);
const Lowering kQuantize({"quantized_decomposed.quantize_per_tensor.default",
                          "quantized_decomposed.quantize_per_tensor.tensor",
                          "quantized_decomposed.quantize_per_channel"},
                         quantize);
const Lowering kDequantize({"quantized_decomposed.dequantize_per_tensor.default",
                            "quantized_decomposed.dequantize_per_tensor.tensor",
                            "quantized_decomposed.dequantize_per_channel"},
                           dequantize);

}  // namespace
}  // namespace ortbridge
