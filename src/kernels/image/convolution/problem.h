// A convolution with its operands checked, and the algorithms that compute it. None is empty.
#pragma once

#include <limits>
#include <vector>

#include "kernels/gemm/epilogue.h"
#include "kernels/image/convolution/filter.h"
#include "kernels/image/image.h"

namespace ortbridge::kernels {

class QuantizingFormat;

// output = clamp(sum + bias + residual, low, high), or 0 where gate <= gate_low or
// gate >= gate_high, as in the gradient of a clamp.
struct ConvEpilogue {
  const float* bias = nullptr;
  const float* residual = nullptr;
  const float* gate = nullptr;
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();
  float gate_low = 0;
  float gate_high = std::numeric_limits<float>::quiet_NaN();
  // In place of all but the bias. It has a row for each pixel and writes the node's outputs, so the
  // output image is only room for the sums, and may have no memory.
  const Epilogue* program = nullptr;

  // Whether the tile product can do all of it.
  bool is_bias_and_clamp() const { return !program && !residual && !gate; }
};

struct Tap {
  Axes offset{};
  int64_t index = 0;  // In the filter.
};

// Output pixels that use the same taps. Point p of `count` is the output at origin + p * step,
// and reads the input at p * input_step + offset for each tap. A plain convolution has one phase;
// a transposed one has a phase for each remainder of the stride, and so multiplies no zeros.
struct Phase {
  Axes count{};
  Axes origin{};
  Axes step{1, 1, 1};
  Axes input_step{1, 1, 1};
  std::vector<Tap> taps;

  Axes output_at(const Axes& p) const {
    return {origin[0] + p[0] * step[0], origin[1] + p[1] * step[1], origin[2] + p[2] * step[2]};
  }
  Axes input_at(const Axes& p, const Axes& offset = {}) const {
    return {p[0] * input_step[0] + offset[0], p[1] * input_step[1] + offset[1],
            p[2] * input_step[2] + offset[2]};
  }
};

// A 1x1 convolution: activation(clamp(source @ weights + bias)). The weights are packed panels.
struct Expansion {
  Image source;
  const float* weights = nullptr;
  const float* bias = nullptr;
  Limits limits{-std::numeric_limits<float>::infinity(), std::numeric_limits<float>::infinity()};
  // Optional. It has one input and one output, both float32.
  const pointwise::Program* activation = nullptr;
};

// A 1x1 convolution into `target`. The weights are packed panels; the epilogue has no program.
struct Projection {
  Image target;
  const float* weights = nullptr;
  ConvEpilogue epilogue;
};

struct Convolution {
  Sliding window;
  Axes kernel{};
  bool transposed = false;
  Image input;
  // For the weight gradient this is the output's gradient, and `filter` has only sizes.
  Image output;
  // A depthwise filter is stored as one group, with a column for each output channel.
  Filter filter;
  // The output channels of each group if the convolution is depthwise, or else 0.
  int64_t depthwise = 0;
  ConvEpilogue epilogue;
  // Only if depthwise. It makes the input, which then has only sizes.
  const Expansion* expansion = nullptr;
  // Only if depthwise. It takes the output, which then has only sizes.
  const Projection* projection = nullptr;
  // Only for convolve_directly, with one tap: a factor for each sample and channel of the input.
  const float* input_scale = nullptr;
  // Whether each element of the operands is two bfloat16: see paired_operands.h.
  bool pairs = false;

  std::vector<Phase> phases() const;
};

void convolve_directly(Context& context, const Convolution& problem);
void weight_gradient_directly(Context& context, const Convolution& problem,
                              const FilterGradient& gradient);

// Of one group, and not transposed. `panels` hold a matrix with a row for each tap and channel, the
// channels padded to whole groups.
void convolve_quantized(Context& context, const Convolution& problem,
                        const QuantizingFormat& format, const uint8_t* panels);

bool suits_long_rows(const Convolution& problem);
void convolve_long_rows(Context& context, const Convolution& problem);
void weight_gradient_of_long_rows(Context& context, const Convolution& problem,
                                  const FilterGradient& gradient);

bool suits_few_columns(const Convolution& problem);
void convolve_few_columns(Context& context, const Convolution& problem);
void weight_gradient_of_few_columns(Context& context, const Convolution& problem,
                                    const FilterGradient& gradient);

bool suits_pixel_pairs(const Convolution& problem);
// False if the input has an infinity or a NaN, which it would spread to a neighbour.
bool convolve_pixel_pairs(Context& context, const Convolution& problem);
void weight_gradient_of_pixel_pairs(Context& context, const Convolution& problem,
                                    const FilterGradient& gradient);

void convolve_depthwise(Context& context, const Convolution& problem);
void weight_gradient_depthwise(Context& context, const Convolution& problem,
                               const FilterGradient& gradient);

// Whether Winograd's algorithm applies and saves time. It alone reads bfloat16 operands as they
// are.
bool suits_winograd(const Convolution& problem);
// These return false if they meet an infinity, a NaN or a value that dwarfs its neighbours, which
// they would spread over a whole tile.
bool convolve_by_winograd(Context& context, const Convolution& problem);
bool weight_gradient_by_winograd(Context& context, const Convolution& problem,
                                 const FilterGradient& gradient);

}  // namespace ortbridge::kernels
