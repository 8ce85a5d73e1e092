// torch.nn.functional.interpolate and its gradients. Coordinates are computed as PyTorch computes
// them, in its precision, because a last bit can choose another pixel.
#include <cmath>
#include <numbers>

#include "ops/image/cubic.h"
#include "ops/image/resample.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

enum class Filter { nearest, nearest_exact, linear, cubic, lanczos };

class Resizer {
 public:
  Resizer(Builder& b, const Call& call)
      : b_(b), call_(call), axes_(static_cast<int>(call.result().shape.size()) - 2) {
    const std::string& kind = call.has("kind") ? call.text("kind") : call.op();
    const auto names = [&](const char* word) { return kind.find(word) != std::string::npos; };
    filter_ = names("nearest_exact") ? Filter::nearest_exact
              : names("nearest")     ? Filter::nearest
              : names("linear")      ? Filter::linear
              : names("cubic")       ? Filter::cubic
                                     : Filter::lanczos;
    antialias_ = names("_aa");
    align_corners_ = call.has("align_corners") && call.flag("align_corners");
    const DType dtype = call.result().dtype;
    unsupported_if(!is_float(dtype) && !(is_nearest() && dtype == DType::uint8),
                   "integers, which PyTorch blends in fixed point");
    dtype_ = dtype == DType::float64 && !is_nearest() ? dtype : DType::float32;
  }

  Value lower() const {
    if (prefers_onnx_operator(b_, call_, axes_) && onnx_agrees()) return onnx_resize();
    if (is_nearest() || (filter_ == Filter::linear && !antialias_)) {
      if (const std::optional<int> axis = long_line(b_, call_, axes_)) return line(*axis);
    }
    return resample(b_, call_, axes_, [&](int axis, const Size& inputs, const Size& outputs) {
      const Axis along{inputs, outputs, given_scale(axis)};
      return is_nearest() ? nearest(along) : antialias_ ? antialiased(along) : interpolated(along);
    });
  }

 private:
  struct Axis {
    Size inputs;
    Size outputs;
    // Outputs for each input, or 0 if the sizes decide.
    double given;
  };

  bool is_nearest() const { return filter_ == Filter::nearest || filter_ == Filter::nearest_exact; }

  double given_scale(int axis) const {
    if (align_corners_) return 0;
    if (call_.op().starts_with("ortbridge")) return call_.reals("scales").at(axis);

    const char* name =
        axes_ == 1 ? "scales" : std::array{"scales_d", "scales_h", "scales_w"}[3 - axes_ + axis];
    return call_.has(name) ? std::max(call_.real(name), 0.0) : 0;
  }

  // Inputs for each output.
  Value step(const Axis& axis) const {
    if (axis.given > 0) return b_.tensor(1 / axis.given, dtype_);
    if (!align_corners_) return b_.tensor(axis.inputs, dtype_) / axis.outputs;
    return b_.tensor((axis.inputs - 1) * less(1, axis.outputs), dtype_) / max(axis.outputs - 1, 1);
  }

  Value places(const Axis& axis) const { return b_.cast(b_.iota(axis.outputs, 0, 2), dtype_); }

  Value are_equal(const Size& x, const Size& y) const {
    return b_.tensor(1 - less(x, y) - less(y, x), DType::boolean);
  }

  // Whether PyTorch takes a path that ignores the scale when a size is kept or doubled.
  Value takes_shortcuts() const {
    if (call_.has("grad_output") || axes_ == 1)
      return b_.tensor(call_.has("grad_output"), DType::boolean);
    const aten::Variable& x = call_.traced("self");
    const Shape& shape = call_.result().shape;
    const Size wide = x.strides[1] == 1 ? less(3, shape[1]) : 0;
    return b_.tensor(wide + (axes_ == 2 ? less(shape[2] + shape[3], 129) : 0), DType::boolean);
  }

  Value line(int index) const {
    const bool backward = call_.has("grad_output");
    const Size& given = call_.tensor(backward ? "grad_output" : "self").size(2 + index);
    const Size& made = call_.result().shape[2 + index];
    const Axis axis{backward ? made : given, backward ? given : made, given_scale(index)};
    const char* rule = filter_ == Filter::nearest         ? "nearest"
                       : filter_ == Filter::nearest_exact ? "nearest_exact"
                       : align_corners_                   ? "corners"
                                                          : "linear";
    return resample_line(b_, call_, axes_, {{"rule", rule}},
                         is_nearest() ? nearest_step(axis) : step(axis));
  }

  Value nearest_step(const Axis& axis) const {
    Value scale = step(axis);
    if (filter_ == Filter::nearest && axis.given > 0) {
      const Value simple = b_.where(are_equal(axis.outputs, 2 * axis.inputs), 0.5, scale);
      scale = b_.where(takes_shortcuts(),
                       b_.where(are_equal(axis.outputs, axis.inputs), 1.0, simple), scale);
    }
    return scale;
  }

  Taps nearest(const Axis& axis) const {
    const Value scale = nearest_step(axis);
    const Value place = filter_ == Filter::nearest ? places(axis) : places(axis) + 0.5;
    return {b_.min(b_.cast(place * scale, DType::int64), axis.inputs - 1)};
  }

  Taps interpolated(const Axis& axis) const {
    const bool cubic = filter_ == Filter::cubic;
    Value source =
        align_corners_ ? step(axis) * places(axis) : step(axis) * (places(axis) + 0.5) - 0.5;
    if (!cubic)
      source = b_.where(are_equal(axis.inputs, axis.outputs), places(axis), b_.max(source, 0));
    const Value first = b_.min(b_.floor(source), axis.inputs - 1);
    const Value fraction = b_.clamp(source - first, 0, 1);
    const Value offset = cubic ? b_.iota(4, 1, 2) - 1 : b_.iota(2, 1, 2);
    const Value positions = b_.clamp(b_.cast(first, DType::int64) + offset, 0, axis.inputs - 1);
    return {positions, cubic ? cubic_weight(b_, b_.abs(fraction - offset), kCubicParameter)
                             : b_.where(b_.eq(offset, 0), 1 - fraction, fraction)};
  }

  Value smooth_filter(Value t, int radius) const {
    const auto sinc = [&](Value x) {
      return b_.where(b_.eq(x, 0), 1, b_.sin(x * std::numbers::pi) / (x * std::numbers::pi));
    };
    const Value weight = filter_ == Filter::linear  ? 1 - t
                         : filter_ == Filter::cubic ? cubic_weight(b_, t, -0.5)
                                                    : sinc(t) * sinc(t / radius);
    return b_.where(b_.lt(t, radius), weight, 0);
  }

  // When it shrinks an image, the filter widens by the same factor.
  Taps antialiased(const Axis& axis) const {
    const int radius = filter_ == Filter::linear ? 1 : filter_ == Filter::cubic ? 2 : 3;
    const Size widest = axis.given > 0   ? Size(static_cast<int64_t>(std::ceil(1 / axis.given)))
                        : align_corners_ ? ceil_div(axis.inputs - 1, max(axis.outputs - 1, 1))
                                         : ceil_div(axis.inputs, axis.outputs);
    Value scale = step(axis);
    // The forward pass skips an axis whose size is kept.
    if (!call_.has("grad_output"))
      scale = b_.where(are_equal(axis.inputs, axis.outputs), 1.0, scale);
    const Value width = b_.max(scale, 1);
    const Value center = scale * (places(axis) + 0.5);
    const Value first = b_.max(b_.trunc(center - width * radius + 0.5), 0);
    const Value end = b_.min(b_.trunc(center + width * radius + 0.5), axis.inputs);
    const Value position = first + b_.iota(max(widest, 1) * (2 * radius) + 1, 1, 2);
    const Value exists = b_.lt(position, end);
    const Value distance = b_.abs((position - center + 0.5) * (1 / width));
    const Value weights = b_.where(exists, smooth_filter(distance, radius), 0);
    const Value total = sum(b_, weights, {1}, true);
    return {b_.where(exists, b_.cast(position, DType::int64), -1),
            weights / b_.where(b_.eq(total, 0), 1, total)};
  }

  // ONNX's Resize knows only the sizes, and rounds in its own way between two nearest pixels.
  bool onnx_agrees() const {
    for (int a = 0; a < axes_; ++a) {
      const Size& inputs = call_.tensor("self").size(2 + a);
      const Size& outputs = call_.result().shape[2 + a];
      const double given = given_scale(a);
      const auto whole = static_cast<int64_t>(given);
      if (given > 0 && (given != whole || outputs != inputs * whole)) return false;
      const bool power_of_two = outputs == inputs || outputs == inputs * 2 ||
                                outputs == inputs * 4 || outputs == inputs * 8;
      if (is_nearest() && !power_of_two) return false;
    }
    // It takes three dimensions as one volume, and lets a NaN into the next channel.
    return !antialias_ && (axes_ != 1 || is_nearest());
  }

  Value onnx_resize() const {
    const char* coordinates = is_nearest()     ? "asymmetric"
                              : align_corners_ ? "align_corners"
                                               : "half_pixel";
    return b_.onnx("Resize", {call_.tensor("self"), {}, {}, b_.sizes(call_.result().shape)},
                   call_.result(),
                   {{"mode", is_nearest()                ? "nearest"
                             : filter_ == Filter::linear ? "linear"
                                                         : "cubic"},
                    {"coordinate_transformation_mode", coordinates},
                    {"nearest_mode", "floor"}});
  }

  Builder& b_;
  const Call& call_;
  int axes_;
  Filter filter_;
  bool antialias_;
  bool align_corners_;
  // Of coordinates and weights.
  DType dtype_;
};

Values resize(Builder& b, const Call& call) {
  unsupported_if(call.op().ends_with(".vec"), "this overload");
  return {Resizer(b, call).lower()};
}

// clang-format off
const Lowering kResize({
    "ortbridge.resize", "ortbridge.resize_backward",
    "aten.upsample_nearest1d", "aten.upsample_nearest1d_backward",
    "aten.upsample_nearest2d", "aten.upsample_nearest2d_backward",
    "aten.upsample_nearest3d", "aten.upsample_nearest3d_backward",
    "aten._upsample_nearest_exact1d", "aten._upsample_nearest_exact1d_backward",
    "aten._upsample_nearest_exact2d", "aten._upsample_nearest_exact2d_backward",
    "aten._upsample_nearest_exact3d", "aten._upsample_nearest_exact3d_backward",
    "aten.upsample_linear1d", "aten.upsample_linear1d_backward",
    "aten.upsample_bilinear2d", "aten.upsample_bilinear2d_backward",
    "aten.upsample_trilinear3d", "aten.upsample_trilinear3d_backward",
    "aten.upsample_bicubic2d", "aten.upsample_bicubic2d_backward",
    "aten._upsample_bilinear2d_aa", "aten._upsample_bilinear2d_aa_backward",
    "aten._upsample_bicubic2d_aa", "aten._upsample_bicubic2d_aa_backward",
    "aten._upsample_lanczos2d_aa", "aten._upsample_lanczos2d_aa_backward"}, resize);
// clang-format on

}  // namespace
}  // namespace ortbridge
