// The convolution operator, and the one that packs its weight.
#include "kernels/gemm/formats/integer_format.h"
#include "kernels/gemm/pairs.h"
#include "kernels/image/convolution/convolution_kernel.h"
#include "kernels/image/convolution/paired_operands.h"
#include "schema/convolution_operands.h"

namespace ortbridge::kernels {
namespace {

using enum conv::Operand;

void point_at(const Tensor& weight, Filter& filter) {
  if (weight.dtype == DType::bfloat16) {
    filter.halves = weight.as<uint16_t>();
  } else {
    filter.data = weight.as<float>();
  }
}

class WeightReader : public ConvolutionKernel {
 public:
  using ConvolutionKernel::ConvolutionKernel;

 protected:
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
};

// PackFilter(weight): the weight in the order that Conv reads.
class PackFilter : public WeightReader {
 public:
  using WeightReader::WeightReader;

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
// With `packed_channels`, the number of output channels, the weight comes from PackFilter. With a
// quantizing `format` too, it comes from PackWeight, as [panels, kernel..., groups, bytes].
//
// A float32 depthwise one in two dimensions may have a 1x1 convolution on each side, given by a
// packed weight and a bias:
// - Inputs 6 and 7 are applied to x first, and clamped by `widening_low` and `widening_high`. The
//   program `widening_epilogue`, of float32 and with no other operand, may follow them.
// - Inputs 8 and 9 turn the clamped result into `narrowing_channels`. The residual and the gate
//   then belong to that convolution, as do `narrowing_low` and `narrowing_high`.
//
// Input 10 is for a float32 filter of one tap. It is an image of one pixel, which multiplies x.
//
// With `epilogue`, a pointwise program whose input `product_input` is the result as a matrix with a
// row for each pixel, the node gives the program's outputs. Its other inputs follow those eleven.
class Conv : public WeightReader {
 public:
  explicit Conv(const AttributeReader& attributes)
      : WeightReader(attributes),
        packed_channels_(attributes.integer("packed_channels")),
        projection_channels_(attributes.integer("narrowing_channels").value_or(0)),
        product_input_(attributes.integer("product_input").value_or(0)) {
    if (attributes.text("format")) format_ = &quantizing_format(attributes);
    const auto read = [&](RealName name, float& limit) {
      limit = attributes.real(name).value_or(limit);
    };
    read("widening_low", expansion_.limits.low);
    read("widening_high", expansion_.limits.high);
    read("low", epilogue_.low);
    read("high", epilogue_.high);
    read("narrowing_low", projection_.low);
    read("narrowing_high", projection_.high);
    for (ConvEpilogue* either : {&epilogue_, &projection_}) {
      read("gate_low", either->gate_low);
      read("gate_high", either->gate_high);
    }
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
    Convolution c = format_            ? with_quantized_weight(context)
                    : packed_channels_ ? with_packed_weight(context)
                                       : with_weight(context, kWeight);
    c.input = input_image(context, kInput, axes, dtype);
    Expansion expansion;
    if (context.has_input(kExpansionWeight)) {
      expansion = expansion_of(context, c);
      c.expansion = &expansion;
      c.input = {nullptr, c.input.batch, c.input.size, groups_ * c.filter.depth};
    }
    require(c.input.channels == Dims{groups_, c.filter.depth}.product(), "the input must have ",
            groups_, " groups of ", c.filter.depth, " channels, but it has ", c.input.channels);
    if (context.has_input(kInputScale)) c.input_scale = input_scale_of(context, c);
    const Axes size =
        transposed_ ? input_sizes(context, kSizes, axes) : window_.places(c.input.size, c.kernel);
    c.output = {nullptr, c.input.batch, size, Dims{c.filter.groups, c.filter.columns}.product()};
    c.epilogue = epilogue_;
    c.epilogue.bias = bias_at(context, kBias, c.output.channels);
    Projection projection;
    std::optional<Epilogue> program;
    if (context.has_input(kProjectionWeight)) {
      projection = projection_of(context, c);
      c.projection = &projection;
    } else if (program_) {
      require(!context.has_input(kResidual) && !context.has_input(kGate),
              "an epilogue cannot follow a residual or a gate");
      const Dims matrix{Dims{c.output.batch, Dims(size).product()}.product(), c.output.channels};
      c.epilogue.program =
          &program.emplace(context, *program_, product_input_, kEpilogueInputs, matrix);
      c.output.data = program->room_for_product();
    } else {
      read_residual_and_gate(context, c.output, c.epilogue);
      c.output = output_image(context, c.output, axes);
    }
    if (c.output.channels == 0 || c.output.pixels() == 0) return;
    if (!format_) return convolve(context, c, dtype);
    convolve_quantized(context, c, *format_, context.dense(context.input(kWeight)).as<uint8_t>());
  }

 private:
  static void convolve(Context& context, Convolution& c, DType dtype) {
    if (c.input_scale) return convolve_directly(context, c);
    if (suits_winograd(c) && convolve_by_winograd(context, c)) return;
    if (dtype == DType::bfloat16) c = paired_by_channel(context, c);
    if (c.depthwise) return convolve_depthwise(context, c);
    if (suits_few_columns(c)) return convolve_few_columns(context, c);
    if (suits_pixel_pairs(c) && convolve_pixel_pairs(context, c)) return;
    if (suits_long_rows(c)) return convolve_long_rows(context, c);
    convolve_directly(context, c);
  }

  Convolution with_packed_weight(Context& context) const {
    const DType dtype = operand_dtype(context);
    const Tensor weight = context.dense(context.input(kWeight, dtype, window_.axes + 4));
    require(*packed_channels_ > 0 && *packed_channels_ <= weight.numel() &&
                *packed_channels_ % groups_ == 0,
            "packed_channels does not suit the weight: ", *packed_channels_);
    require(reinterpret_cast<uintptr_t>(weight.data) % sizeof(float) == 0,
            "the packed weight must start at a multiple of 4 bytes");
    Convolution c{window_, last_axes(weight.shape.begin() + 2, window_.axes, 1), transposed_};
    // Pairs do not tell whether the depth is odd.
    const int64_t depth = dtype == DType::bfloat16
                              ? context.input(kInput, dtype, window_.axes + 2).shape[1] / groups_
                              : weight.shape[-2];
    size_filter(c, *packed_channels_ / groups_, depth);
    require(weight.shape == packed_shape(c, dtype), "the packed weight must have shape ",
            packed_shape(c, dtype), ", not ", weight.shape);
    point_at(weight, c.filter);
    c.filter.packed = true;
    return c;
  }

  Convolution with_quantized_weight(Context& context) const {
    const Tensor& weight = context.input(kWeight, DType::uint8, window_.axes + 3);
    const int64_t depth = context.input(kInput, DType::float32, window_.axes + 2).shape[1];
    const int64_t columns = packed_channels_.value_or(0);
    require(groups_ == 1 && !transposed_ && !context.has_input(kInputScale),
            "a quantized convolution cannot be grouped, transposed or scaled");
    require(columns > 0 && columns <= weight.numel(),
            "packed_channels does not suit the weight: ", columns);
    require_packed({.shape = {weight.shape[0], weight.shape[-2], weight.shape[-1]}},
                   format_->layout, depth, columns);
    Convolution c{window_, last_axes(weight.shape.begin() + 1, window_.axes, 1)};
    size_filter(c, columns, depth);
    return c;
  }

  static const float* bias_at(Context& context, int index, int64_t channels) {
    if (!context.has_input(index)) return nullptr;
    const Tensor bias = context.dense(context.input(index, DType::float32, 1));
    require(bias.shape[0] == channels, "the bias must have ", channels, " values, not ",
            bias.shape[0]);
    return bias.as<float>();
  }

  // The packed weight of a 1x1 convolution beside the depthwise one.
  const float* panels_at(Context& context, const Convolution& c, int index, int64_t depth,
                         int64_t columns) const {
    require(c.depthwise > 0 && !transposed_ && window_.axes == 2 &&
                operand_dtype(context) == DType::float32,
            "only a float32 depthwise convolution in two dimensions takes input ", index);
    const Tensor weight = context.dense(context.input(index, DType::float32));
    require(depth > 0 && columns > 0 && columns <= weight.numel(), "input ", index, " of shape ",
            weight.shape, " cannot turn ", depth, " channels into ", columns);
    const Dims expected{1, ceil_div(columns, kPanelWidth), 1, 1, depth, kPanelWidth};
    require(weight.shape == expected, "input ", index, " must have shape ", expected, ", not ",
            weight.shape);
    return weight.as<float>();
  }

  Expansion expansion_of(Context& context, const Convolution& c) const {
    require(volume(c.input.size) > 0, "the image to expand must not be empty, but its shape is ",
            context.input(kInput).shape);
    const int64_t channels = Dims{groups_, c.filter.depth}.product();
    return {c.input, panels_at(context, c, kExpansionWeight, c.input.channels, channels),
            bias_at(context, kExpansionBias, channels), expansion_.limits,
            activation_ ? &*activation_ : nullptr};
  }

  Projection projection_of(Context& context, const Convolution& c) const {
    require(!program_, "an epilogue cannot follow a projection");
    Projection result{
        {nullptr, c.output.batch, c.output.size, projection_channels_},
        panels_at(context, c, kProjectionWeight, c.output.channels, projection_channels_),
        projection_};
    result.epilogue.bias = bias_at(context, kProjectionBias, projection_channels_);
    read_residual_and_gate(context, result.target, result.epilogue);
    result.target = output_image(context, result.target, window_.axes);
    return result;
  }

  const float* input_scale_of(Context& context, const Convolution& c) const {
    require(!c.depthwise && !transposed_ && c.filter.taps == 1 &&
                operand_dtype(context) == DType::float32,
            "only a float32 convolution of one tap, and not a depthwise one, takes input 10");
    const Image scale = input_image(context, kInputScale, window_.axes);
    require(scale.has_shape_of({nullptr, c.input.batch, {1, 1, 1}, c.input.channels}),
            "input 10 must have one pixel for each sample of the input, not the shape ",
            context.input(kInputScale).shape);
    return scale.data;
  }

  void read_residual_and_gate(Context& context, const Image& output, ConvEpilogue& epilogue) const {
    const auto like_output = [&](int index) -> const float* {
      if (!context.has_input(index)) return nullptr;
      const Image image = input_image(context, index, window_.axes);
      require(image.has_shape_of(output), "input ", index, " must have the output's sizes, not ",
              context.input(index).shape);
      return image.data;
    };
    epilogue.residual = like_output(kResidual);
    epilogue.gate = like_output(kGate);
  }

  const QuantizingFormat* format_ = nullptr;
  std::optional<int64_t> packed_channels_;
  int64_t projection_channels_;
  ConvEpilogue epilogue_;
  ConvEpilogue projection_;
  Expansion expansion_;
  std::optional<pointwise::Program> activation_;
  int64_t product_input_;
  std::optional<pointwise::Program> program_;
};

const Register<PackFilter> kPackFilter("PackFilter");
const Register<Conv> kConv("Conv");

}  // namespace
}  // namespace ortbridge::kernels
