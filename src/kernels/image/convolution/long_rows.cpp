// Convolution of an image with few channels, such as a network's first. Its patches are made of
// runs too short to copy quickly, so the product reads them in place, from one padded copy.
#include "kernels/image/convolution/patches.h"
#include "kernels/image/convolution/worker_buffers.h"

namespace ortbridge::kernels {
namespace {

constexpr int64_t kMostPoints = 120;

// The part of the padded input that the windows cover.
Image padded_input(Context& context, const Convolution& c) {
  const Image& input = c.input;
  const Axes& before = c.window.pad_before;
  Image image = input;
  for (int a = 0; a < 3; ++a)
    image.size[a] =
        (c.output.size[a] - 1) * c.window.stride[a] + (c.kernel[a] - 1) * c.window.dilation[a] + 1;
  image.data = context.scratch<float>(image.shape(3).product());
  const Axes rows{image.size[0], image.size[1], 1};
  const int64_t length = image.size[2] * image.channels;
  const int64_t left = std::min(before[2] * image.channels, length);
  const int64_t count = std::min(input.size[2] * image.channels, length - left);
  context.parallel_ranges(image.batch * volume(rows), length, [&](int64_t begin, int64_t end, int) {
    Cursor row(rows, begin);
    for (float* to = image.data + begin * length; begin < end;
         ++begin, to += length, row.advance()) {
      const Axes at{row.at[0] - before[0], row.at[1] - before[1], 0};
      float* rest = to;
      if (input.contains(at))
        rest = std::copy_n(input.data + input.offset(row.sample, at), count,
                           std::fill_n(to, left, 0.0F));
      std::fill(rest, to + length, 0.0F);
    }
  });
  return image;
}

// The output's rows, cut into stretches of points that lie evenly apart in the padded input.
struct Stretches {
  Stretches(Context& context, const Convolution& c)
      : image(padded_input(context, c)),
        phase(c.phases()[0]),
        step(even_step(phase.count[2], kMostPoints, 1)),
        grid{phase.count[0], phase.count[1], ceil_div(phase.count[2], step)} {
    for (Tap& tap : phase.taps) {
      for (int a = 0; a < 3; ++a) tap.offset[a] += c.window.pad_before[a];
    }
    int64_t done = 0;
    const Patches patches(image, phase);
    for (const Patches::Run& run : patches.runs) {
      runs.push_back({run.offset, done * kPanelWidth, run.taps * image.channels});
      done += runs.back().depth;
    }
  }

  int64_t count() const { return image.batch * volume(grid); }
  Range points(int64_t index) const {
    return Range{index / grid[2] * phase.count[2], phase.count[2]}.piece(index % grid[2], step);
  }
  Matrix patches(Range points) const {
    const Cursor first(phase.count, points.first);
    return {image.data + image.offset(first.sample, phase.input_at(first.at)),
            phase.input_step[2] * image.channels};
  }

  Image image;
  Phase phase;
  int64_t step;
  Axes grid;
  std::vector<Segment> runs;
};

}  // namespace

bool suits_long_rows(const Convolution& c) {
  // With gaps between the taps or the windows, the copy would cost more than the patches.
  for (int a = 0; a < 3; ++a) {
    if (c.window.stride[a] > c.kernel[a] || c.window.dilation[a] > 1) return false;
  }
  const int64_t run = c.kernel[2] * c.input.channels;
  return !c.transposed && c.filter.groups == 1 && c.input.channels < kPanelWidth && run >= 3 &&
         c.output.size[2] >= 12;
}

void convolve_long_rows(Context& context, const Convolution& c) {
  const Stretches stretches(context, c);
  const Filter filter = c.filter.pack(context);
  const Range columns{0, filter.columns};
  const Limits limits{c.epilogue.low, c.epilogue.high};
  const int64_t cost = stretches.step * columns.count;
  const WorkerBuffers staged(context, c.output.data ? 0 : cost);
  context.parallel_ranges(stretches.count(), cost, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t i = begin; i < end; ++i) {
      const Range points = stretches.points(i);
      float* output = c.output.data ? c.output.data + points.first * columns.count : staged[worker];
      multiply({.rows = points.count,
                .columns = columns.count,
                .a = stretches.patches(points),
                .b = filter.block(0, columns, {0, filter.depth}, nullptr).panels(),
                .c = output,
                .c_stride = columns.count,
                .addend = c.epilogue.bias,
                .limits = c.epilogue.is_bias_and_clamp() ? &limits : nullptr,
                .segments = stretches.runs,
                .pairs = c.pairs});
      if (!c.epilogue.is_bias_and_clamp())
        finish_points(c.epilogue, c.output, stretches.phase, points, columns,
                      {output, columns.count});
    }
  });
}

void weight_gradient_of_long_rows(Context& context, const Convolution& c,
                                  const FilterGradient& gradient) {
  const Stretches stretches(context, c);
  const Filter& f = c.filter;
  const int64_t width = round_up(f.columns, kPanelWidth);
  const int64_t size = f.block_size(f.columns, f.depth);
  const int64_t parts = std::min(stretches.count(), wanted_tasks(context));
  auto* all_sums = context.scratch<float>(parts * size);
  const WorkerBuffers buffers(context, stretches.step * width);
  context.parallel_for(parts, [&](int64_t part, int worker) {
    const int64_t begin = stretches.count() * part / parts;
    for (int64_t i = begin; i < stretches.count() * (part + 1) / parts; ++i) {
      const Range points = stretches.points(i);
      const Matrix dy = Matrix{c.output.data, f.columns}.from(points.first, 0);
      const Panels panels = width == f.columns && width <= 2 * kTileColumns
                                ? Panels{dy.data, width}
                                : pack_panels(dy, points.count, f.columns, buffers[worker]);
      const int64_t share = ceil_div(points.count * f.columns, stretches.runs.size());
      const float* next = dy.from(points.count, 0).data;
      float* sums = all_sums + part * size;
      for (const Segment& run : stretches.runs) {
        multiply({.rows = run.depth,
                  .columns = width,
                  .depth = points.count,
                  .a = stretches.patches(points).from(0, run.a_offset).transposed(),
                  .b = panels,
                  .c = sums,
                  .c_stride = width,
                  .addend = i == begin ? nullptr : sums,
                  .addend_stride = width,
                  .upcoming = {next, 1, share, 0},
                  .pairs = c.pairs});
        sums += run.depth * width;
        next += share;
      }
    }
  });
  add_parts(all_sums, size, parts, size);
  gradient.write({all_sums, f.depth * width, width}, {0, f.columns}, {0, f.depth});
}

}  // namespace ortbridge::kernels
