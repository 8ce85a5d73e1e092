#include "kernels/image/convolution/expanded_rows.h"

namespace ortbridge::kernels {

ExpandedRows::ExpandedRows(Context& context, const Convolution& problem)
    : expansion_(*problem.expansion),
      channels_(problem.input.channels),
      slots_(std::min(problem.input.size[1],
                      (problem.kernel[1] - 1) * problem.window.dilation[1] + 1)),
      buffers_(context, Dims{slots_, problem.input.size[2], channels_}.product()),
      held_(context.workers(), std::vector<int64_t>(slots_, -1)) {}

int64_t ExpandedRows::offset(int64_t sample, const Axes& at, int worker) {
  const Image& source = expansion_.source;
  const int64_t row = sample * source.size[1] + at[1];
  const int64_t slot = at[1] % slots_;
  float* target = buffers_[worker] + slot * source.size[2] * channels_;
  if (held_[worker][slot] != row) {
    held_[worker][slot] = row;
    const int64_t length = source.size[2] * source.channels;
    const float* pixels = source.data + row * length;
    multiply({.rows = source.size[2],
              .columns = channels_,
              .depth = source.channels,
              .a = {pixels, source.channels},
              .b = packed_panels(expansion_.weights, source.channels),
              .c = target,
              .c_stride = channels_,
              .addend = expansion_.bias,
              .limits = &expansion_.limits,
              .upcoming = {pixels + length, 1, length}});
    if (expansion_.activation) {
      const Rectangle in_place[] = {rectangle_at(target, 0), rectangle_at(target, 0)};
      expansion_.activation->run(1, source.size[2] * channels_, in_place);
    }
  }
  return target - data() + at[2] * channels_;
}

}  // namespace ortbridge::kernels
