#include "kernels/gemm/pairs.h"
#include "kernels/image/convolution/convolution_kernel.h"
#include "kernels/image/convolution/paired_operands.h"

namespace ortbridge::kernels {
namespace {

// ConvWeightGrad(x, the output's gradient, kernel sizes). With `channels_last`, the weight's second
// axis comes out last. With `round_to_bfloat16`, the float32 result is so rounded.
class ConvWeightGrad : public ConvolutionKernel {
 public:
  explicit ConvWeightGrad(const AttributeReader& attributes)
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
    if (suits_pixel_pairs(c)) return weight_gradient_of_pixel_pairs(context, c, gradient);
    if (suits_long_rows(c)) return weight_gradient_of_long_rows(context, c, gradient);
    weight_gradient_directly(context, c, gradient);
  }

 private:
  bool channels_last_;
  bool rounded_;
};

const Register<ConvWeightGrad> kConvWeightGrad("ConvWeightGrad");

}  // namespace
}  // namespace ortbridge::kernels
