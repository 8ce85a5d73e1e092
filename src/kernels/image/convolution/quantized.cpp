// Convolution as a matmul in integers. A pixel's channels are quantized once, in groups, and a
// patch is a row of such pixels.
#include <cmath>

#include "kernels/gemm/few_rows.h"
#include "kernels/gemm/formats/integer_format.h"
#include "kernels/gemm/quantize_rows.h"
#include "kernels/image/convolution/patches.h"

namespace ortbridge::kernels {
namespace {

// So many pixels give a mean that is near enough.
constexpr int64_t kSampledPixels = 24;

class QuantizedConvolution {
 public:
  QuantizedConvolution(Context& context, const Convolution& c, const QuantizingFormat& format,
                       const uint8_t* panels)
      : context_(context),
        c_(c),
        format_(format),
        phase_(c.phases()[0]),
        groups_(ceil_div(c.input.channels, kGroupDepth)),
        limits_{c.epilogue.low, c.epilogue.high},
        weights_{.columns = c.output.channels,
                 .groups = groups_ * std::ssize(phase_.taps),
                 .b = panels,
                 .nibbles = format.nibbles,
                 .c_stride = c.output.channels,
                 .addend = {c.epilogue.bias}} {}

  void run() {
    // With one tap no pixel is read twice, so each is quantized where it is needed.
    if (phase_.taps.size() > 1) quantize_image();
    const int64_t each = volume(c_.output.size);
    const bool is_padded = c_.window.pad_before != Axes{} || c_.window.pad_after != Axes{};
    if (pixels_ != nullptr || is_padded || each < kSampledPixels || !format_.refinement(weights_)) {
      return multiply({0, c_.output.pixels()}, nullptr, c_.epilogue.bias);
    }
    // In many nets a channel's mean is several times its spread, and would set the size of every
    // rounding error. So each sample's mean pixel is taken out, and multiplied more exactly.
    auto* means = context_.scratch<float>(c_.input.batch * groups_ * kGroupDepth);
    const float* biases = biases_for(quantized_means(means));
    for (int64_t n = 0; n < c_.input.batch; ++n)
      multiply({n * each, each}, means + n * groups_ * kGroupDepth, biases + n * weights_.columns);
  }

 private:
  void quantize(const float* pixels, int64_t count, const float* mean, RowGroup* target) const {
    quantize_rows({pixels, c_.input.channels}, count, c_.input.channels, kernel_, target, groups_,
                  mean);
  }

  void quantize_image() {
    const Image& input = c_.input;
    pixels_ = context_.scratch<RowGroup>(input.pixels() * groups_);
    context_.parallel_ranges(input.pixels(), 8 * input.channels, [&](int64_t i, int64_t end, int) {
      quantize(input.data + i * input.channels, end - i, nullptr, pixels_ + i * groups_);
    });
  }

  // Leaves in `means` just what the result stands for.
  const RowGroup* quantized_means(float* means) const {
    const Image& input = c_.input;
    const int64_t each = volume(input.size), width = groups_ * kGroupDepth;
    auto* rows = context_.scratch<RowGroup>(input.batch * groups_);
    for (int64_t n = 0; n < input.batch; ++n) {
      float* mean = means + n * width;
      const Matrix sampled{input.data + n * each * input.channels,
                           (each - 1) / (kSampledPixels - 1) * input.channels};
      std::fill_n(mean, width, 0.0F);
      static constexpr float kShare = 1.0F / kSampledPixels;
      multiply_by_rows({.rows = 1,
                        .columns = input.channels,
                        .depth = kSampledPixels,
                        .a = {&kShare, 0, 0},
                        .c = mean},
                       sampled);
      // A NaN must stay in its own pixel.
      std::replace_if(mean, mean + width, [](float x) { return !(std::abs(x) < 1e30F); }, 0.0F);
      quantize(mean, 1, nullptr, rows + n * groups_);
      for (int64_t g = 0; g < groups_; ++g)
        dequantize(rows[n * groups_ + g], mean + g * kGroupDepth);
    }
    return rows;
  }

  // For each sample, the bias and what its mean adds.
  const float* biases_for(const RowGroup* means) const {
    IntegerMatmul product{weights_, &kernel_,
                          [&](int64_t row, int64_t, RowGroup*) { return means + row * groups_; }};
    product.whole.rows = c_.input.batch;
    product.whole.c = context_.scratch<float>(c_.input.batch * weights_.columns);
    run_integer_matmul(context_, product);
    product.whole = *format_.refinement(product.whole);
    product.whole.addend = {product.whole.c, weights_.columns};
    run_integer_matmul(context_, product);
    return product.whole.c;
  }

  void gather(Range points, const float* mean, RowGroup* to) const {
    const Image& input = c_.input;
    if (pixels_ == nullptr && phase_.taps[0].offset == Axes{} &&
        phase_.input_step == Axes{1, 1, 1} && phase_.count == input.size) {
      return quantize(input.data + points.first * input.channels, points.count, mean, to);
    }
    const Image numbered{nullptr, input.batch, input.size, 1};
    for (Cursor point(phase_.count, points.first); points.count-- > 0; point.advance()) {
      for (const Tap& tap : phase_.taps) {
        const Axes at = phase_.input_at(point.at, tap.offset);
        if (!input.contains(at)) {
          std::fill_n(to, groups_, RowGroup{});
        } else if (pixels_ != nullptr) {
          const RowGroup* from = pixels_ + numbered.offset(point.sample, at) * groups_;
          for (int64_t g = 0; g < groups_; ++g) to[g] = from[g];
        } else {
          quantize(input.data + input.offset(point.sample, at), 1, mean, to);
        }
        to += groups_;
      }
    }
  }

  void multiply(Range points, const float* mean, const float* bias) const {
    const ConvEpilogue& epilogue = c_.epilogue;
    IntegerMatmul product{weights_, &kernel_, [&](int64_t row, int64_t count, RowGroup* buffer) {
                            gather({points.first + row, count}, mean, buffer);
                            return buffer;
                          }};
    IntegerTile& whole = product.whole;
    whole.rows = points.count;
    whole.addend = {bias};
    if (epilogue.program || epilogue.gate) {
      product.finish = [&](const Sums& part) {
        finish_points(epilogue, c_.output, phase_, {points.first + part.row, part.rows},
                      {part.column, part.columns}, {part.data, part.stride});
      };
    } else {
      const int64_t offset = points.first * whole.columns;
      whole.c = c_.output.data + offset;
      if (epilogue.residual) whole.residual = {epilogue.residual + offset, whole.columns};
      whole.limits = &limits_;
    }
    run_integer_matmul(context_, product);
  }

  Context& context_;
  const Convolution& c_;
  const QuantizingFormat& format_;
  const IntegerKernel& kernel_ = integer_kernel(true);
  Phase phase_;
  int64_t groups_;
  Limits limits_;
  IntegerTile weights_;
  RowGroup* pixels_ = nullptr;
};

}  // namespace

void convolve_quantized(Context& context, const Convolution& problem,
                        const QuantizingFormat& format, const uint8_t* panels) {
  QuantizedConvolution(context, problem, format, panels).run();
}

}  // namespace ortbridge::kernels
