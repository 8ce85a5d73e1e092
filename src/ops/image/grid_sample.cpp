// Grid sampling and its gradients. Elementwise nodes turn the grid into taps, and kernels that
// know nothing of modes or padding do the sums.
#include "ops/definition.h"
#include "ops/image/cubic.h"
#include "ops/image/windows.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

// Numbered as in PyTorch.
enum class Mode { linear, nearest, cubic };
enum class Padding { zeros, border, reflection };

// A coordinate in pixels, and its derivative by the grid's.
struct Coordinate {
  Value at;
  Value slope;
};

class Sampler {
 public:
  Sampler(Builder& b, const Call& call)
      : b_(b),
        x_(b.widen(call.tensor("input"))),
        axes_(x_.rank() - 2),
        mode_(static_cast<Mode>(call.integer("interpolation_mode"))),
        padding_(static_cast<Padding>(call.integer("padding_mode"))),
        align_corners_(call.flag("align_corners")) {
    const Value grid = call.tensor("grid");
    unsupported_if(grid.dtype() != call.tensor("input").dtype() || !is_float(grid.dtype()),
                   "an input and a grid of these dtypes");
    unsupported_if(mode_ == Mode::cubic && axes_ != 2, "cubic sampling of volumes");
    points_ = {x_.size(0), product(channels_last_sizes(grid))};
    grid_ = b.reshape(b.widen(grid), {points_[0], points_[1], axes_});
  }

  Value forward(const Shape& shape) const {
    const Taps taps = all_taps();
    const Type type{x_.dtype(), {points_[0], points_[1], x_.size(1)}};
    return as_image(b_.fused("SamplePoints", {taps.indices, weights(taps), as_rows(x_)}, {type})[0],
                    shape);
  }

  Values backward(Value dy, const Shape& grid_shape) const {
    const Taps taps = all_taps();
    dy = as_rows(b_.cast(dy, x_.dtype()));
    const Size pixels = product(image_sizes(x_));
    const Value dx = b_.fused("SpreadPoints", {taps.indices, weights(taps), dy, b_.sizes({pixels})},
                              {{x_.dtype(), {x_.size(0), pixels, x_.size(1)}}})[0];
    if (mode_ == Mode::nearest) return {as_image(dx, x_.shape()), b_.tensor(0, x_.dtype())};
    const Value by_weight = b_.fused("SamplePointsWeightGrad", {taps.indices, dy, as_rows(x_)},
                                     {{x_.dtype(), taps.indices.shape()}})[0];
    Values by_coordinate;
    for (int a = axes_ - 1; a >= 0; --a)
      by_coordinate.push_back(b_.unsqueeze(sum(b_, by_weight * weights(taps, a), {0}, false), -1));
    return {as_image(dx, x_.shape()), b_.reshape(b_.concat(by_coordinate, -1), grid_shape)};
  }

  // ONNX Runtime pads the coordinate of a cubic sample, where PyTorch pads each of its taps.
  bool onnx_agrees() const {
    return x_.dtype() == DType::float32 && (mode_ != Mode::cubic || padding_ == Padding::zeros);
  }

  Value onnx_forward(const Call& call) const {
    const bool contrib = b_.target().operators == OperatorSet::contrib && axes_ == 2;
    const std::string mode = std::array{"linear", "nearest", "cubic"}.at(static_cast<int>(mode_));
    Value grid = b_.widen(call.tensor("grid"));
    if (padding_ != Padding::reflection) {
      // Its integer coordinates overflow far outside the image.
      constexpr double kFar = 1e4;
      grid = b_.onnx("Clip", {grid, b_.tensor(-kFar, grid.dtype()), b_.tensor(kFar, grid.dtype())},
                     grid.type());
    }
    return b_.onnx(contrib ? OpName("com.microsoft.GridSample") : OpName("GridSample"), {x_, grid},
                   {x_.dtype(), call.result().shape},
                   {{"mode", contrib && mode_ != Mode::nearest ? "bi" + mode : mode},
                    {"padding_mode",
                     std::array{"zeros", "border", "reflection"}.at(static_cast<int>(padding_))},
                    {"align_corners", align_corners_}});
  }

 private:
  // The indices are [all taps, batch, points]. The factors of each axis have an axis of their own.
  struct Taps {
    Value indices;
    Values weights;
    Values slopes;
  };

  Value as_rows(Value image) const {
    return b_.reshape(image, {image.size(0), image.size(1), product(image_sizes(image))});
  }
  Value as_image(Value rows, const Shape& shape) const {
    const Type type =
        channels_last_type(rows.dtype(), shape[0], last_sizes(shape, axes_), shape[1]);
    return channels_first(b_, b_.reshape(rows, type.shape));
  }
  Value joined(Value taps) const {
    const Size count = product({taps.shape().begin(), taps.shape().end() - 2});
    return b_.reshape(taps, {count, points_[0], points_[1]});
  }

  // The weights, or their derivatives by the coordinate of `axis`.
  Value weights(const Taps& taps, int axis = -1) const {
    Value all = b_.tensor(1, x_.dtype());
    for (int a = 0; a < axes_; ++a) all = all * (a == axis ? taps.slopes[a] : taps.weights[a]);
    return mode_ == Mode::nearest ? all : joined(all);
  }

  Coordinate padded(Coordinate c, const Size& size) const {
    if (padding_ == Padding::zeros) return c;
    if (padding_ == Padding::reflection) {
      const double low = align_corners_ ? 0 : -0.5;
      const Value span = b_.tensor(align_corners_ ? max(size - 1, 1) : size, c.at.dtype());
      const Value distance = b_.abs(c.at - low);
      const Value rest = b_.fmod(distance, span);
      const Value flipped = b_.ne(b_.fmod(b_.floor(distance / span), 2), 0);
      c.slope = b_.where(b_.bit_xor(flipped, b_.lt(c.at, low)), -c.slope, c.slope);
      c.at = b_.where(flipped, span - rest, rest) + low;
    }
    // NaN goes to the first pixel.
    const Value positive = b_.gt(c.at, 0);
    return {b_.where(positive, b_.min(c.at, size - 1), 0),
            b_.where(positive & b_.lt(c.at, size - 1), c.slope, 0)};
  }

  Taps all_taps() const {
    Taps taps{b_.tensor(0, DType::int64)};
    Value exists = b_.tensor(1, DType::boolean);
    for (int a = 0; a < axes_; ++a) {
      const Size& size = x_.size(2 + a);
      const Value half = b_.tensor(align_corners_ ? size - 1 : size, x_.dtype()) / 2;
      Coordinate c{(b_.select(grid_, 2, axes_ - 1 - a) + 1) * half, half};
      if (!align_corners_) c.at = c.at - 0.5;
      const Value position = positions(c, size, a, taps);
      const Value within = b_.ge(position, 0) & b_.le(position, size - 1);
      exists = exists & within;
      taps.indices = taps.indices * size + b_.cast(b_.where(within, position, 0), DType::int64);
    }
    taps.indices = joined(b_.where(exists, taps.indices, -1));
    return taps;
  }

  // Appends the factors of this axis to `taps`.
  Value positions(Coordinate c, const Size& size, int axis, Taps& taps) const {
    if (mode_ != Mode::cubic) c = padded(c, size);
    if (mode_ == Mode::nearest) {
      taps.weights.push_back(b_.tensor(1, x_.dtype()));
      return b_.round(c.at);
    }
    const Value first = b_.floor(c.at);
    const Value fraction = c.at - first;
    if (mode_ == Mode::linear) {
      const Value second = b_.cast(b_.iota(2, axis, axes_ + 2), DType::boolean);
      taps.weights.push_back(b_.where(second, fraction, 1 - fraction));
      taps.slopes.push_back(b_.where(second, c.slope, -c.slope));
      return first + second;
    }
    const Value offset = b_.iota(4, axis, axes_ + 2) - 1;
    const Value distance = b_.abs(fraction - offset);
    taps.weights.push_back(cubic_weight(b_, distance, kCubicParameter));
    taps.slopes.push_back(cubic_slope(b_, distance, kCubicParameter) *
                          b_.where(b_.le(offset, 0), c.slope, -c.slope));
    return padded({first + offset, c.slope}, size).at;
  }

  Builder& b_;
  Value x_;
  int axes_;
  Mode mode_;
  Padding padding_;
  bool align_corners_;
  Shape points_;
  Value grid_;
};

Values grid_sample(Builder& b, const Call& call) {
  const Sampler sampler(b, call);
  if (!b.target().has_cpu_kernels() && sampler.onnx_agrees()) return {sampler.onnx_forward(call)};
  return {sampler.forward(call.result().shape)};
}

Values grid_sample_backward(Builder& b, const Call& call) {
  Values gradients =
      Sampler(b, call).backward(call.tensor("grad_output"), call.tensor("grid").shape());
  if (!call.has_result(0)) gradients[0] = {};
  return gradients;
}

// [taps, batch, points] as [batch, 1, taps, points].
Value beside_channels(Builder& b, Value taps) { return b.unsqueeze(b.swap_axes(taps, 0, 1), 1); }

Value flat_taps(Builder& b, Value taps) {
  return b.reshape(taps, {taps.size(0), taps.size(1), taps.size(2) * taps.size(3)});
}

// [batch, channels, taps, points]: the pixels that the node's taps name.
Value tapped_pixels(Builder& b, const Node& node) {
  const Value pixels = node.input(2);
  const Value indices = beside_channels(b, node.input(0));
  const Shape shape{pixels.size(0), pixels.size(1), indices.size(2), indices.size(3)};
  const Value flat = flat_taps(b, b.expand(indices, shape));
  return b.reshape(b.onnx("GatherElements", {b.pad(pixels, 2, 0, 1), flat},
                          {pixels.dtype(), flat.shape()}, {{"axis", 2}}),
                   shape);
}

Value tap_weights(Builder& b, const Node& node) {
  return beside_channels(b, b.where(b.ge(node.input(0), 0), node.input(1), 0));
}

Values sample_points_in_onnx(Builder& b, const Node& node) {
  return {channels_last(b, sum(b, tapped_pixels(b, node) * tap_weights(b, node), {2}, false))};
}

Values spread_points_in_onnx(Builder& b, const Node& node) {
  const Size& pixels = node.output().size(1);
  const Value terms = flat_taps(b, b.unsqueeze(node.input(2), 2) * tap_weights(b, node));
  const Value indices = flat_taps(b, beside_channels(b, node.input(0)));
  return {channels_last(b, sum_at(b, terms, indices, pixels))};
}

Values weight_gradient_in_onnx(Builder& b, const Node& node) {
  const Value products = tapped_pixels(b, node) * b.unsqueeze(node.input(1), 2);
  return {b.swap_axes(sum(b, products, {1}, false), 0, 1)};
}

const Lowering kGridSample({"aten.grid_sampler_2d", "aten.grid_sampler_3d",
                            "aten._grid_sampler_2d_cpu_fallback"},
                           grid_sample);
const Lowering kGridSampleBackward({"aten.grid_sampler_2d_backward",
                                    "aten.grid_sampler_3d_backward",
                                    "aten._grid_sampler_2d_cpu_fallback_backward"},
                                   grid_sample_backward);
const Define kSamplePoints("SamplePoints", {.standard = sample_points_in_onnx});
const Define kSpreadPoints("SpreadPoints", {.standard = spread_points_in_onnx});
const Define kWeightGrad("SamplePointsWeightGrad", {.standard = weight_gradient_in_onnx});

}  // namespace
}  // namespace ortbridge
