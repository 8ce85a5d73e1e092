// Convolution as a matmul in integers. A pixel's channels are quantized once, in groups, and a
// patch is a row of such pixels.
#include "kernels/gemm/formats/integer_format.h"
#include "kernels/gemm/quantize_rows.h"
#include "kernels/image/convolution/patches.h"

namespace ortbridge::kernels {

void convolve_quantized(Context& context, const Convolution& c, const QuantizingFormat& format,
                        const uint8_t* panels) {
  const IntegerKernel& kernel = integer_kernel(true);
  const Image& input = c.input;
  const Phase phase = c.phases()[0];
  const int64_t groups = ceil_div(input.channels, kGroupDepth), columns = c.output.channels;
  const auto quantize = [&](int64_t pixel, int64_t count, RowGroup* target) {
    quantize_rows(Matrix{input.data, input.channels}.from(pixel, 0), count, input.channels, kernel,
                  target, groups);
  };
  // With one tap no pixel is read twice, so each is quantized where it is needed.
  RowGroup* pixels = nullptr;
  if (phase.taps.size() > 1) {
    pixels = context.scratch<RowGroup>(input.pixels() * groups);
    context.parallel_ranges(input.pixels(), 4 * input.channels, [&](int64_t i, int64_t end, int) {
      quantize(i, end - i, pixels + i * groups);
    });
  }
  const bool is_matrix = pixels == nullptr && phase.taps[0].offset == Axes{} &&
                         phase.input_step == Axes{1, 1, 1} && phase.count == input.size;

  const ConvEpilogue& epilogue = c.epilogue;
  const Limits limits{epilogue.low, epilogue.high};
  IntegerMatmul product{.whole = {.rows = c.output.pixels(),
                                  .columns = columns,
                                  .groups = groups * std::ssize(phase.taps),
                                  .b = panels,
                                  .nibbles = format.nibbles,
                                  .c = c.output.data,
                                  .c_stride = columns,
                                  .addend = {epilogue.bias}},
                        .kernel = &kernel};
  product.rows = [&](int64_t first, int64_t count, RowGroup* buffer) {
    if (is_matrix) {
      quantize(first, count, buffer);
      return buffer;
    }
    RowGroup* to = buffer;
    for (Cursor point(phase.count, first); count > 0; --count, point.advance()) {
      for (const Tap& tap : phase.taps) {
        const Axes at = phase.input_at(point.at, tap.offset);
        if (!input.contains(at)) {
          std::fill_n(to, groups, RowGroup{});
        } else if (const Image index{nullptr, input.batch, input.size, 1}; pixels != nullptr) {
          const RowGroup* from = pixels + index.offset(point.sample, at) * groups;
          for (int64_t g = 0; g < groups; ++g) to[g] = from[g];
        } else {
          quantize(index.offset(point.sample, at), 1, to);
        }
        to += groups;
      }
    }
    return buffer;
  };
  if (epilogue.program || epilogue.gate) {
    product.finish = [&](const Sums& part) {
      finish_points(epilogue, c.output, phase, {part.row, part.rows}, {part.column, part.columns},
                    {part.data, part.stride});
    };
  } else {
    product.whole.residual = {epilogue.residual, columns};
    product.whole.limits = &limits;
  }
  run_integer_matmul(context, product);
}

}  // namespace ortbridge::kernels
