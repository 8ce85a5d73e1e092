#include "kernels/image/convolution/paired_operands.h"

#include "kernels/gemm/pairs.h"

namespace ortbridge::kernels {
namespace {

Tensor halves_of(const Image& image, const Dims& shape) {
  return {const_cast<uint16_t*>(image.halves), DType::bfloat16, shape, dense_strides(shape)};
}

Image widened(Context& context, const Image& image) {
  return {widened(context, halves_of(image, image.shape(3))).as<float>(), image.batch, image.size,
          image.channels};
}

// Each group with an odd number of channels gets a zero more.
Image with_paired_channels(Context& context, const Image& image, int64_t groups) {
  const Tensor pairs =
      paired(context, halves_of(image, {image.pixels() * groups, image.channels / groups}), -1);
  return {pairs.as<float>(), image.batch, image.size, groups * pairs.shape[-1]};
}

Image with_paired_samples(Context& context, const Image& image) {
  const int64_t length = volume(image.size) * image.channels;
  const int64_t batch = ceil_div(image.batch, 2);
  auto* pairs = context.scratch<uint32_t>(batch * length);
  context.parallel_ranges(length, 2 * batch, [&](int64_t begin, int64_t end, int) {
    for (int64_t n = 0; n < batch; ++n) {
      const uint16_t* low = image.halves + 2 * n * length + begin;
      interleave(low, 2 * n + 1 < image.batch ? low + length : nullptr, 1, end - begin,
                 pairs + n * length + begin);
    }
  });
  return {reinterpret_cast<float*>(pairs), batch, image.size, image.channels};
}

}  // namespace

Convolution paired_by_channel(Context& context, Convolution c) {
  c.pairs = multiplies_pairs() && !c.depthwise && c.filter.depth > 1 && c.input.pixels() > 0;
  c.input =
      c.pairs ? with_paired_channels(context, c.input, c.filter.groups) : widened(context, c.input);
  c.filter = c.pairs ? c.filter.pack_pairs(context) : c.filter.pack(context);
  return c;
}

Convolution paired_by_sample(Context& context, Convolution c) {
  c.pairs = multiplies_pairs() && !c.depthwise && c.input.batch > 1;
  for (Image* image : {&c.input, &c.output})
    *image = c.pairs ? with_paired_samples(context, *image) : widened(context, *image);
  return c;
}

}  // namespace ortbridge::kernels
