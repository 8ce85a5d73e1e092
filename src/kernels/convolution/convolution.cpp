// The convolution operators. Operands have PyTorch's shapes; images come out channels-last.
// The two factors are both float32 or both bfloat16. All else is float32.
#include "kernels/convolution/paired_operands.h"
#include "kernels/matrix/pairs.h"
#include "types/depthwise.h"

namespace ortbridge::kernels {
namespace {

// The taps of one axis that reach the outputs at `remainder` modulo the stride.
std::vector<std::pair<int64_t, int64_t>> axis_taps(const Convolution& c, int axis,
                                                   int64_t remainder) {
  std::vector<std::pair<int64_t, int64_t>> taps;
  for (int64_t k = 0; k < c.kernel[axis]; ++k) {
    const int64_t offset = k * c.window.dilation[axis] - c.window.pad_before[axis];
    if (!c.transposed) {
      taps.emplace_back(k, offset);
    } else if ((remainder - offset) % c.window.stride[axis] == 0) {
      taps.emplace_back(k, (remainder - offset) / c.window.stride[axis]);
    }
  }
  // The input is read in the order of memory.
  if (c.transposed) std::reverse(taps.begin(), taps.end());
  return taps;
}

Phase phase_at(const Convolution& c, const Axes& origin) {
  Phase phase{.origin = origin};
  (c.transposed ? phase.step : phase.input_step) = c.window.stride;
  for (int a = 0; a < 3; ++a)
    phase.count[a] = ceil_div(c.output.size[a] - origin[a], phase.step[a]);
  const auto rows = axis_taps(c, 1, origin[1]);
  const auto columns = axis_taps(c, 2, origin[2]);
  for (const auto& [i, z] : axis_taps(c, 0, origin[0])) {
    for (const auto& [j, y] : rows) {
      for (const auto& [k, x] : columns)
        phase.taps.push_back({{z, y, x}, (i * c.kernel[1] + j) * c.kernel[2] + k});
    }
  }
  return phase;
}

void point_at(const Tensor& weight, Filter& filter) {
  if (weight.dtype == DType::bfloat16) {
    filter.halves = weight.as<uint16_t>();
  } else {
    filter.data = weight.as<float>();
  }
}

// The attributes that the operators share.
class ConvolutionKernel : public Kernel {
 public:
  explicit ConvolutionKernel(const Attributes& attributes)
      : window_(attributes),
        groups_(attributes.integer("group").value_or(1)),
        transposed_(attributes.integer("transposed").value_or(0) != 0) {
    require(groups_ >= 1, "group must be positive, not ", groups_);
  }

 protected:
  // Sets the sizes of the filter from those of one group.
  void size_filter(Convolution& c, int64_t columns, int64_t depth) const {
    c.depthwise = is_depthwise(groups_, columns, depth) ? columns : 0;
    c.filter.groups = c.depthwise ? 1 : groups_;
    c.filter.columns = c.depthwise ? Dims{groups_, columns}.product() : columns;
    c.filter.depth = depth;
    c.filter.taps = Dims(c.kernel).product();
    require(c.filter.taps > 0, "the kernel must not be empty");
  }

  // Input `index` is [output channels, depth, kernel...], or [input channels, columns, kernel...]
  // for a transposed convolution.
  Convolution with_weight(Context& context, int index) const {
    Tensor weight = context.input(index, operand_dtype(context), window_.axes + 2);
    require(weight.shape[0] % groups_ == 0, "a weight of shape ", weight.shape,
            " cannot be cut into ", groups_, " groups");
    for (int d = 2; d + 1 < weight.rank(); ++d) {
      if (weight.strides[d] != weight.strides[d + 1] * weight.shape[d + 1])
        weight = context.dense(weight);
    }
    Convolution c{window_, last_axes(weight.shape.begin() + 2, window_.axes, 1), transposed_};
    const int64_t sizes[2] = {weight.shape[0] / groups_, weight.shape[1]};
    const int column_axis = transposed_ ? 1 : 0;
    size_filter(c, sizes[column_axis], sizes[1 - column_axis]);
    Tensor view{weight.data,
                weight.dtype,
                {groups_, sizes[column_axis], c.filter.depth, c.filter.taps},
                {sizes[0] * weight.strides[0], weight.strides[column_axis],
                 weight.strides[1 - column_axis], weight.strides[-1]}};
    // The columns of all groups must lie evenly apart.
    if (c.depthwise > 1) view = context.dense(view);
    point_at(view, c.filter);
    c.filter.group_stride = view.strides[0];
    c.filter.column_stride = view.strides[c.depthwise == 1 ? 0 : 1];
    c.filter.depth_stride = view.strides[2];
    c.filter.tap_stride = view.strides[3];
    return c;
  }

  Dims packed_shape(const Convolution& c, DType dtype) const {
    const int64_t per_element = dtype == DType::bfloat16 ? 2 : 1;
    Dims shape{c.filter.groups, ceil_div(c.filter.columns, kPanelWidth)};
    for (int a = 3 - window_.axes; a < 3; ++a) shape.push_back(c.kernel[a]);
    shape.push_back(ceil_div(c.filter.depth, per_element));
    shape.push_back(kPanelWidth * per_element);
    return shape;
  }

  Sliding window_;
  int64_t groups_;
  bool transposed_;
};

// PackFilter(weight): the weight in the order that Conv reads.
class PackFilter : public ConvolutionKernel {
 public:
  using ConvolutionKernel::ConvolutionKernel;

  void run(Context& context) const override {
    const Convolution c = with_weight(context, 0);
    const DType dtype = operand_dtype(context);
    const Tensor packed = context.output(0, dtype, packed_shape(c, dtype));
    if (packed.numel() == 0) return;
    if (dtype == DType::bfloat16) {
      c.filter.pack_pairs(context, packed.as<float>());
    } else {
      c.filter.pack(context, packed.as<float>());
    }
  }
};

// Conv(x, weight, bias?, residual?, output sizes if transposed, gate?); see ConvEpilogue.
// With `packed_channels`, the number of output channels, the weight comes from PackFilter.
//
// A depthwise one in two dimensions may take two more inputs, the packed weight and the bias of a
// 1x1 convolution. That is applied to x first, and clamped by `widening_low` and `widening_high`.
// The program `widening_epilogue`, of float32 and with no other operand, may follow it.
//
// With `epilogue`, a pointwise program whose input `product_input` is the result as a matrix with a
// row for each pixel, the node gives the program's outputs. Its other inputs follow those eight.
class Conv : public ConvolutionKernel {
 public:
  explicit Conv(const Attributes& attributes)
      : ConvolutionKernel(attributes),
        packed_channels_(attributes.integer("packed_channels")),
        product_input_(attributes.integer("product_input").value_or(0)) {
    const auto read = [&](const char* name, float& limit) {
      limit = attributes.real(name).value_or(limit);
    };
    read("widening_low", widening_.limits.low);
    read("widening_high", widening_.limits.high);
    read("low", epilogue_.low);
    read("high", epilogue_.high);
    read("gate_low", epilogue_.gate_low);
    read("gate_high", epilogue_.gate_high);
    if (const auto text = attributes.text("epilogue")) program_.emplace(*text);
    if (const auto text = attributes.text("widening_epilogue")) {
      const pointwise::Program& one = activation_.emplace(*text);
      require(one.inputs() == std::vector{DType::float32} && one.outputs().size() == 1 &&
                  one.outputs()[0].dtype == DType::float32 && one.outputs()[0].parts == 1,
              "widening_epilogue must have one input and one output, both float32");
    }
    require(!program_ || !(attributes.real("low") || attributes.real("high")),
            "an epilogue cannot follow a clamp");
  }

  void run(Context& context) const override {
    const int axes = window_.axes;
    const DType dtype = operand_dtype(context);
    Convolution c = packed_channels_ ? with_packed_weight(context) : with_weight(context, 1);
    c.input = input_image(context, 0, axes, dtype);
    Widening widening;
    if (context.has_input(6)) {
      widening = widening_of(context, c);
      c.widening = &widening;
      c.input = {nullptr, c.input.batch, c.input.size, groups_ * c.filter.depth};
    }
    require(c.input.channels == Dims{groups_, c.filter.depth}.product(), "the input must have ",
            groups_, " groups of ", c.filter.depth, " channels, but it has ", c.input.channels);
    const Axes size =
        transposed_ ? input_sizes(context, 4, axes) : window_.places(c.input.size, c.kernel);
    const int64_t channels = Dims{c.filter.groups, c.filter.columns}.product();
    c.output = {nullptr, c.input.batch, size, channels};
    c.epilogue = epilogue(context, c.output);
    std::optional<Epilogue> program;
    if (program_) {
      require(c.epilogue.is_bias_and_clamp(), "an epilogue cannot follow a residual or a gate");
      const Dims matrix{Dims{c.output.batch, Dims(size).product()}.product(), channels};
      c.epilogue.program = &program.emplace(context, *program_, product_input_, 8, matrix);
      c.output.data = program->room_for_product();
    } else {
      c.output = output_image(context, c.output, axes);
    }
    if (channels == 0 || c.output.pixels() == 0) return;
    if (suits_winograd(c) && convolve_by_winograd(context, c)) return;
    if (dtype == DType::bfloat16) c = paired_by_channel(context, c);
    if (c.depthwise) return convolve_depthwise(context, c);
    if (suits_few_columns(c)) return convolve_few_columns(context, c);
    if (suits_long_rows(c)) return convolve_long_rows(context, c);
    convolve_directly(context, c);
  }

 private:
  Convolution with_packed_weight(Context& context) const {
    const DType dtype = operand_dtype(context);
    const Tensor weight = context.dense(context.input(1, dtype, window_.axes + 4));
    require(*packed_channels_ > 0 && *packed_channels_ <= weight.numel() &&
                *packed_channels_ % groups_ == 0,
            "packed_channels does not suit the weight: ", *packed_channels_);
    require(reinterpret_cast<uintptr_t>(weight.data) % sizeof(float) == 0,
            "the packed weight must start at a multiple of 4 bytes");
    Convolution c{window_, last_axes(weight.shape.begin() + 2, window_.axes, 1), transposed_};
    // Pairs do not tell whether the depth is odd.
    const int64_t depth = dtype == DType::bfloat16
                              ? context.input(0, dtype, window_.axes + 2).shape[1] / groups_
                              : weight.shape[-2];
    size_filter(c, *packed_channels_ / groups_, depth);
    require(weight.shape == packed_shape(c, dtype), "the packed weight must have shape ",
            packed_shape(c, dtype), ", not ", weight.shape);
    point_at(weight, c.filter);
    c.filter.packed = true;
    return c;
  }

  static const float* bias_at(Context& context, int index, int64_t channels) {
    if (!context.has_input(index)) return nullptr;
    const Tensor bias = context.dense(context.input(index, DType::float32, 1));
    require(bias.shape[0] == channels, "the bias must have ", channels, " values, not ",
            bias.shape[0]);
    return bias.as<float>();
  }

  Widening widening_of(Context& context, const Convolution& c) const {
    require(c.depthwise > 0 && !transposed_ && window_.axes == 2 &&
                operand_dtype(context) == DType::float32,
            "only a float32 depthwise convolution in two dimensions takes input 6");
    require(c.input.channels > 0 && volume(c.input.size) > 0,
            "the image to widen must not be empty, but its shape is ", context.input(0).shape);
    const int64_t channels = Dims{groups_, c.filter.depth}.product();
    const Tensor weight = context.dense(context.input(6, DType::float32));
    const Dims expected{1, ceil_div(channels, kPanelWidth), 1, 1, c.input.channels, kPanelWidth};
    require(weight.shape == expected, "input 6 must have shape ", expected, ", not ", weight.shape);
    return {c.input, weight.as<float>(), bias_at(context, 7, channels), widening_.limits,
            activation_ ? &*activation_ : nullptr};
  }

  ConvEpilogue epilogue(Context& context, const Image& output) const {
    ConvEpilogue result = epilogue_;
    result.bias = bias_at(context, 2, output.channels);
    const auto like_output = [&](int index) -> const float* {
      if (!context.has_input(index)) return nullptr;
      const Image image = input_image(context, index, window_.axes);
      require(image.has_shape_of(output), "input ", index, " must have the output's sizes, not ",
              context.input(index).shape);
      return image.data;
    };
    result.residual = like_output(3);
    result.gate = like_output(5);
    return result;
  }

  std::optional<int64_t> packed_channels_;
  ConvEpilogue epilogue_;
  Widening widening_;
  std::optional<pointwise::Program> activation_;
  int64_t product_input_;
  std::optional<pointwise::Program> program_;
};

// ConvWeightGrad(x, the output's gradient, kernel sizes). With `channels_last`, the weight's second
// axis comes out last. With `round_to_bfloat16`, the float32 result is so rounded.
class ConvWeightGrad : public ConvolutionKernel {
 public:
  explicit ConvWeightGrad(const Attributes& attributes)
      : ConvolutionKernel(attributes),
        channels_last_(attributes.integer("channels_last").value_or(0) != 0),
        rounded_(attributes.integer("round_to_bfloat16").value_or(0) != 0) {}

  void run(Context& context) const override {
    const int axes = window_.axes;
    const DType dtype = operand_dtype(context);
    Convolution c{window_, input_sizes(context, 2, axes), false,
                  input_image(context, 0, axes, dtype), input_image(context, 1, axes, dtype)};
    require(c.input.batch == c.output.batch && c.input.channels % groups_ == 0 &&
                c.output.channels % groups_ == 0,
            "an input of shape ", context.input(0).shape, " and a gradient of shape ",
            context.input(1).shape, " must share a batch and split into ", groups_, " groups");
    size_filter(c, c.output.channels / groups_, c.input.channels / groups_);
    Dims shape{c.output.channels};
    if (!channels_last_) shape.push_back(c.filter.depth);
    for (int a = 3 - axes; a < 3; ++a) shape.push_back(c.kernel[a]);
    if (channels_last_) shape.push_back(c.filter.depth);
    const FilterGradient gradient{context.output(0, DType::float32, shape).as<float>(),
                                  c.filter.depth, c.filter.taps, channels_last_, rounded_};
    if (shape.product() == 0 || c.output.pixels() == 0) {
      std::fill_n(gradient.data, shape.product(), 0.0F);
      return;
    }
    if (suits_winograd(c) && weight_gradient_by_winograd(context, c, gradient)) return;
    if (dtype == DType::bfloat16) c = paired_by_sample(context, c);
    if (c.depthwise) return weight_gradient_depthwise(context, c, gradient);
    if (suits_few_columns(c)) return weight_gradient_of_few_columns(context, c, gradient);
    if (suits_long_rows(c)) return weight_gradient_of_long_rows(context, c, gradient);
    weight_gradient_directly(context, c, gradient);
  }

 private:
  bool channels_last_;
  bool rounded_;
};

const Register<PackFilter> kPackFilter("PackFilter");
const Register<Conv> kConv("Conv");
const Register<ConvWeightGrad> kConvWeightGrad("ConvWeightGrad");

}  // namespace

std::vector<Phase> Convolution::phases() const {
  Axes origins{1, 1, 1};
  for (int a = 0; transposed && a < 3; ++a) origins[a] = std::min(window.stride[a], output.size[a]);
  std::vector<Phase> result;
  for (Cursor origin(origins, 0); origin.sample == 0; origin.advance())
    result.push_back(phase_at(*this, origin.at));
  return result;
}

}  // namespace ortbridge::kernels
