// Convolution and its gradients. The input's gradient is a convolution of the other direction.
#include "ops/image/convolution.h"

#include "ops/definition.h"
#include "ops/image/windows.h"
#include "ops/linear/matmul.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

struct Geometry {
  Sliding sliding;
  int64_t groups;
  bool transposed;

  static Geometry of(const Call& call) {
    const int axes = call.tensor("weight").rank() - 2;
    unsupported_if(axes < 1 || axes > 3, "convolutions of other than 1 to 3 dimensions");
    return {Sliding::of(call, axes), call.integer("groups"), call.flag("transposed")};
  }
  static Geometry of(const Node& node) {
    return {Sliding::of(node), node.integer("group"), node.integer("transposed", 0) != 0};
  }
  Attributes attributes() const {
    Attributes attributes = sliding.attributes();
    attributes["group"] = groups;
    return attributes;
  }
};

// Other providers have kernels of their own for the 16-bit floats.
Value for_target(Builder& b, Value x) { return b.target().has_cpu_kernels() ? b.widen(x) : x; }

// `shape` is the result's, channels first.
Value convolve(Builder& b, Value x, Value weight, Value bias, const Geometry& geometry,
               const Shape& shape) {
  Attributes attributes = geometry.attributes();
  x = for_target(b, x);
  const Shape sizes = last_sizes(shape, geometry.sliding.axes());
  if (geometry.transposed) attributes["transposed"] = 1;
  const Values operands{x, b.cast(weight, x.dtype()), bias ? b.cast(bias, x.dtype()) : Value(),
                        Value(), geometry.transposed ? b.sizes(sizes) : Value()};
  const Type type = channels_last_type(x.dtype(), shape[0], sizes, shape[1]);
  return channels_first(b, b.fused("Conv", operands, {type}, attributes)[0]);
}

// The kernel would transpose an input whose channels lie apart, and its result again. For a few
// taps on each channel that is more work than the convolution, which is a sum of shifted slices.
bool is_cheaper_as_slices(Builder& b, const Call& call, const Geometry& geometry) {
  constexpr int64_t kMostTaps = 7, kLongRow = 64;
  const Value x = call.tensor("input"), weight = call.tensor("weight");
  return b.target().has_cpu_kernels() && x.rank() == 3 && x.producer() == nullptr &&
         call.traced("input").strides[2] == 1 && x.size(2).at_least(kLongRow) &&
         x.dtype() == DType::float32 && !geometry.transposed && geometry.sliding.strides[0] == 1 &&
         weight.size(0) == geometry.groups && weight.size(1) == 1 && weight.size(2).is_constant() &&
         weight.size(2).value() <= kMostTaps;
}

Value sum_of_slices(Builder& b, const Call& call, const Sliding& sliding) {
  const Value x = b.pad(call.tensor("input"), 2, sliding.pads[0], sliding.pads[1]);
  const Value weight = call.tensor("weight");
  Value y = call.has("bias") ? b.unsqueeze(call.tensor("bias"), 1) : Value();
  for (int64_t tap = 0; tap < weight.size(2).value(); ++tap) {
    const Value term = b.slice(x, 2, tap * sliding.dilations[0], call.result().shape[2]) *
                       b.select(weight, 2, tap);
    y = y ? y + term : term;
  }
  return y;
}

Values convolution(Builder& b, const Call& call) {
  const Value x = call.tensor("input");
  const Value weight = call.tensor("weight");
  const Value bias = call.tensor("bias");
  // PyTorch finds these out only when it runs the call.
  unsupported_if(x.dtype() != weight.dtype() || (bias && bias.dtype() != x.dtype()),
                 "operands of different dtypes");
  unsupported_if(
      x.rank() != weight.rank() || (bias && bias.shape() != Shape{call.result().shape[1]}),
      "operands whose shapes do not agree");
  const Geometry geometry = Geometry::of(call);
  if (is_cheaper_as_slices(b, call, geometry)) return {sum_of_slices(b, call, geometry.sliding)};
  return {convolve(b, x, weight, bias, geometry, call.result().shape)};
}

Values convolution_backward(Builder& b, const Call& call) {
  const Value dy = for_target(b, call.tensor("grad_output"));
  const Value x = b.cast(call.tensor("input"), dy.dtype());
  const Value weight = call.tensor("weight");
  const Geometry forward = Geometry::of(call);
  Values gradients(3);
  if (dy.numel() == 0) {
    for (size_t i = 0; i < gradients.size(); ++i) {
      if (call.has_result(i)) gradients[i] = b.zeros(call.result(i));
    }
    return gradients;
  }
  if (call.has_result(0)) {
    const Geometry backward{forward.sliding, forward.groups, !forward.transposed};
    Shape shape = x.shape();
    // An output padding of a whole stride or more leaves room for places that do not exist.
    for (int a = 0; forward.transposed && a < forward.sliding.axes(); ++a) {
      shape[2 + a] = shape[2 + a] +
                     per_axis(call, "output_padding", x.rank() - 2)[a] / forward.sliding.strides[a];
    }
    gradients[0] = convolve(b, dy, weight, {}, backward, shape);
    for (int d = 2; d < x.rank(); ++d) gradients[0] = b.slice(gradients[0], d, 0, x.size(d));
  }
  if (call.has_result(1)) {
    // Our kernel writes whichever order PyTorch gives the gradient.
    const bool last = b.target().has_cpu_kernels() && dy.dtype() == DType::float32 &&
                      call.traced_result(1).strides[1] == 1;
    Attributes attributes = forward.attributes();
    attributes["channels_last"] = last;
    gradients[1] = b.fused(
        "ConvWeightGrad",
        {forward.transposed ? dy : x, forward.transposed ? x : dy, b.sizes(image_sizes(weight))},
        {{dy.dtype(), (last ? channels_last(b, weight) : weight).shape()}}, attributes)[0];
    if (last) gradients[1] = channels_first(b, gradients[1]);
  }
  if (call.has_result(2)) gradients[2] = sum(b, b.widen(dy), all_but_channels(dy.rank()), false);
  return gradients;
}

// Sequences are [time, batch, channels] and the weight is [taps, inputs, outputs].
Values conv_tbc(Builder& b, const Call& call) {
  const int64_t pad = call.integer("pad");
  const Value y =
      convolve(b, b.move_axis(call.tensor("self"), 0, 2), b.swap_axes(call.tensor("weight"), 0, 2),
               call.tensor("bias"), {{{1}, {1}, {pad, pad}}, 1, false},
               permuted(call.result().shape, {1, 2, 0}));
  return {b.move_axis(y, 2, 0)};
}

// ONNX Runtime has no Conv for float64 or integers.
bool has_onnx_conv(DType dtype) { return widened(dtype) == DType::float32; }

// [groups, batch * places, channels of a group * taps].
Value patches(Builder& b, Value x, const Geometry& geometry, const Shape& places,
              const Shape& kernel) {
  Values positions;
  for (int a = 0; a < geometry.sliding.axes(); ++a) {
    const Size& size = x.size(2 + a);
    positions.push_back(
        geometry.transposed
            ? geometry.sliding.places_reading(b, a, places[a], size, kernel[a])
            : inside(b, geometry.sliding.positions(b, a, places[a], kernel[a]), size));
  }
  const Size depth = floor_div(x.size(1), geometry.groups) * product(kernel);
  const Value windows = b.move_axis(take_windows(b, x, positions, 0), 1, -2);
  return b.swap_axes(b.reshape(windows, {x.size(0) * product(places), geometry.groups, depth}), 0,
                     1);
}

Value conv_by_patches(Builder& b, Value x, Value weight, const Geometry& geometry, Value like) {
  const Shape kernel = image_sizes(weight);
  const Value rows = patches(b, x, geometry, channels_last_sizes(like), kernel);
  weight = b.reshape(weight, {geometry.groups, floor_div(weight.size(0), geometry.groups),
                              weight.size(1), product(kernel)});
  weight = geometry.transposed ? b.move_axis(weight, 2, 3) : b.move_axis(weight, 1, 3);
  weight = b.reshape(weight, {geometry.groups, rows.size(2), weight.size(3)});
  return b.reshape(b.swap_axes(matmul(b, rows, weight), 0, 1), like.shape());
}

// Where the wanted size is not a fixed distance from the natural one, it makes more and slices.
Value conv_transpose(Builder& b, const Values& operands, const Geometry& geometry,
                     const Type& type) {
  Sliding sliding = geometry.sliding;
  const int axes = sliding.axes();
  Integers output_padding(axes);
  Type made = type;
  for (int a = 0; a < axes; ++a) {
    const Size natural = (operands[0].size(2 + a) - 1) * sliding.strides[a] +
                         (operands[1].size(2 + a) - 1) * sliding.dilations[a] + 1 - sliding.pads[a];
    const Size more = type.shape[2 + a] - natural;
    const int64_t extra = more.is_constant() ? more.value() : sliding.strides[a] - 1;
    // The CUDA provider takes only pads that are the same at both ends.
    const int64_t rest = extra + sliding.pads[a];
    const bool is_even = rest >= 0 && rest < sliding.strides[a];
    sliding.pads[axes + a] = is_even ? sliding.pads[a] : std::max<int64_t>(-extra, 0);
    output_padding[a] = extra + sliding.pads[axes + a];
    made.shape[2 + a] = natural + extra;
  }
  Attributes attributes = Geometry{sliding, geometry.groups, true}.attributes();
  attributes["output_padding"] = output_padding;
  Value y = b.onnx("ConvTranspose", operands, made, attributes);
  for (int d = 2; d < y.rank(); ++d) y = b.slice(y, d, 0, type.shape[d]);
  return y;
}

Values conv_in_onnx(Builder& b, const Node& node) {
  const Geometry geometry = Geometry::of(node);
  const Value x = node.input(conv::kInput);
  const Value weight = node.input(conv::kWeight);
  const Value bias = node.input(conv::kBias);
  const Type type = channels_first(b, node.output()).type();
  Value y;
  if (has_onnx_conv(x.dtype()) && x.numel() != 0 && weight.numel() != 0) {
    const Values operands = bias ? Values{x, weight, bias} : Values{x, weight};
    y = geometry.transposed ? conv_transpose(b, operands, geometry, type)
                            : b.onnx("Conv", operands, type, geometry.attributes());
  } else {
    y = x.numel() == 0 || weight.numel() == 0
            ? b.zeros(type)
            : channels_first(b, conv_by_patches(b, x, weight, geometry, node.output()));
    if (bias) y = y + per_channel(b, bias, x.rank());
  }
  // Only the CPU fuses an epilogue, and only where the kernel runs.
  return {channels_last(b, y)};
}

// The batch becomes the channels, and the output's gradient the filter.
Values weight_gradient_in_onnx(Builder& b, const Node& node) {
  const Geometry geometry = Geometry::of(node);
  const Sliding& sliding = geometry.sliding;
  const Value x = node.input(0);
  const Value dy = node.input(1);
  const Type& type = node.output().type();
  if (dy.numel() == 0 || x.numel() == 0) return {b.zeros(type)};
  if (!has_onnx_conv(x.dtype())) {
    const Value rows = patches(b, x, geometry, image_sizes(dy), image_sizes(node.output()));
    const Value columns =
        b.reshape(b.swap_axes(dy, 0, 1),
                  {geometry.groups, floor_div(dy.size(1), geometry.groups), rows.size(1)});
    return {b.reshape(matmul(b, columns, rows), type.shape)};
  }
  Shape shape = x.shape();
  shape[0] = type.shape[1];
  shape[1] = x.size(0) * geometry.groups;
  const Value grouped =
      b.reshape(x, {x.size(0), geometry.groups, type.shape[1], product(image_sizes(x))});
  Type made{type.dtype, {type.shape[1], type.shape[0]}};
  for (int a = 0; a < sliding.axes(); ++a) {
    const Size padded = x.size(2 + a) + sliding.pads[a] + sliding.pads[sliding.axes() + a];
    made.shape.push_back(
        floor_div(padded - (dy.size(2 + a) - 1) * sliding.strides[a] - 1, sliding.dilations[a]) +
        1);
  }
  const Geometry swapped{
      {sliding.dilations, sliding.strides, sliding.pads}, geometry.groups, false};
  Value gradient =
      b.onnx("Conv", {b.reshape(b.swap_axes(grouped, 0, 2), shape), b.swap_axes(dy, 0, 1)}, made,
             swapped.attributes());
  for (int d = 2; d < x.rank(); ++d) gradient = b.slice(gradient, d, 0, type.shape[d]);
  return {b.swap_axes(gradient, 0, 1)};
}

const Lowering kConvolution({"aten.convolution", "aten._convolution"}, convolution);
const Lowering kConvolutionBackward({"aten.convolution_backward"}, convolution_backward);
const Lowering kConvTbc({"aten.conv_tbc"}, conv_tbc);
const Define kConv("Conv", {.standard = conv_in_onnx, .has_kernel = gives_float32});
const Define kConvWeightGrad("ConvWeightGrad",
                             {.standard = weight_gradient_in_onnx, .has_kernel = gives_float32});

}  // namespace
}  // namespace ortbridge
