// Convolution that makes very few channels, such as a network's last. They would leave most of a
// vector empty, so the taps share it: each pixel is first multiplied by the weights of all taps.
#include "kernels/image/convolution/patches.h"

namespace ortbridge::kernels {
namespace {

// The weights as those of a 1x1 convolution with a column for each tap and output channel.
Filter taps_as_columns(Context& context, const Filter& filter) {
  const Filter packed = filter.pack(context);
  const int64_t columns = filter.taps * filter.columns;
  auto* weights = context.scratch<float>(filter.depth * columns);
  for (int64_t tap = 0; tap < filter.taps; ++tap) {
    for (int64_t c = 0; c < filter.depth; ++c) {
      std::copy_n(packed.data + (tap * filter.depth + c) * kPanelWidth, filter.columns,
                  weights + c * columns + tap * filter.columns);
    }
  }
  return {weights, 1, columns, filter.depth, 1, false, 0, 1, columns};
}

// Adds up, for some points of one row, what each tap has made of its pixel.
void add_taps(const Convolution& c, const Image& products, const Phase& phase, Range points,
              float* sums) {
  const int64_t columns = c.output.channels;
  const Cursor first(phase.count, points.first);
  for (int64_t i = 0; i < points.count; ++i) {
    for (int64_t k = 0; k < columns; ++k)
      sums[i * columns + k] = c.epilogue.bias ? c.epilogue.bias[k] : 0;
  }
  for (const Tap& tap : phase.taps) {
    const Axes at = phase.input_at(first.at, tap.offset);
    if (!products.contains(0, at[0]) || !products.contains(1, at[1])) continue;
    const int64_t start = products.offset(first.sample, at) + tap.index * columns;
    const int64_t end = std::min(points.count, products.size[2] - at[2]);
    for (int64_t k = 0; k < columns; ++k) {
      for (int64_t i = std::max<int64_t>(-at[2], 0); i < end; ++i)
        sums[i * columns + k] += products.data[start + i * products.channels + k];
    }
  }
}

constexpr int64_t kMostColumns = 4;

}  // namespace

bool suits_few_columns(const Convolution& c) {
  const Filter& f = c.filter;
  // The products take memory for every pixel, so they must not dwarf the input.
  return f.groups == 1 && f.columns <= kMostColumns && f.taps > kMostColumns &&
         f.taps * f.columns <= 8 * f.depth && c.input.pixels() > 0 &&
         (c.transposed || c.window.stride == Axes{1, 1, 1});
}

void convolve_few_columns(Context& context, const Convolution& c) {
  Convolution spread{c.window, {1, 1, 1}, false,
                     c.input,  c.input,   taps_as_columns(context, c.filter)};
  spread.pairs = c.pairs;
  spread.window.stride = {1, 1, 1};
  spread.window.pad_before = {};
  Image& products = spread.output;
  products.channels = spread.filter.columns;
  products.data = context.scratch<float>(products.shape(3).product());
  convolve_directly(context, spread);

  const std::vector<Phase> phases = c.phases();
  const int64_t rows = c.output.batch * phases[0].count[0] * phases[0].count[1];
  const int64_t cost = c.output.pixels() / rows * c.filter.taps;
  context.parallel_ranges(rows, cost, [&](int64_t begin, int64_t end, int) {
    constexpr int64_t kPoints = 64;
    float sums[kPoints * kMostColumns];
    for (int64_t row = begin; row < end; ++row) {
      for (const Phase& phase : phases) {
        const Range all{row * phase.count[2], phase.count[2]};
        if (all.first >= c.output.batch * volume(phase.count)) continue;
        for (int64_t i = 0; i * kPoints < all.count; ++i) {
          add_taps(c, products, phase, all.piece(i, kPoints), sums);
          finish_points(c.epilogue, c.output, phase, all.piece(i, kPoints), {0, c.output.channels},
                        {sums, c.output.channels});
        }
      }
    }
  });
}

// With a stride of 1, the input and the output's gradient can change places.
void weight_gradient_of_few_columns(Context& context, const Convolution& c,
                                    const FilterGradient& gradient) {
  const Filter& f = c.filter;
  Convolution swapped{c.window, c.kernel, true,
                      c.output, c.input,  {nullptr, 1, f.depth, f.columns, f.taps}};
  swapped.pairs = c.pairs;
  auto* sums = context.scratch<float>(f.depth * f.columns * f.taps);
  weight_gradient_directly(context, swapped, {sums, f.columns, f.taps, false, gradient.rounded});
  for (Cursor i({f.depth, f.columns, f.taps}, 0); i.sample == 0; i.advance()) {
    const auto [channel, column, reversed] = i.at;
    // A transposed convolution lists its taps backwards.
    const int64_t tap = f.taps - 1 - reversed;
    const int64_t within =
        gradient.channels_last ? tap * f.depth + channel : channel * f.taps + tap;
    gradient.data[column * f.depth * f.taps + within] = *sums++;
  }
}

}  // namespace ortbridge::kernels
