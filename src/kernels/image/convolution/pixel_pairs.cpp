// A convolution that makes 8 channels or fewer would leave half of a vector empty. So two
// neighbouring pixels count as one of twice the channels, made by a filter that is one tap wider.
#include <atomic>
#include <cmath>

#include "kernels/image/convolution/problem.h"

namespace ortbridge::kernels {
namespace {

// It has sizes, but no weights.
struct Paired : Convolution {
  explicit Paired(const Convolution& c) : Convolution(c), taps(c.phases()[0].taps) {
    for (int a = 0; a < 3; ++a) {
      const auto offset = [a](const Tap& tap) { return tap.offset[a]; };
      window.pad_before[a] = -offset(std::ranges::min(taps, {}, offset));
    }
    transposed = false;
    window.stride[2] = 2;
    ++kernel[2];
    output.size[2] /= 2;
    output.channels *= 2;
    filter = {nullptr, 1, output.channels, c.filter.depth, volume(kernel)};
  }

  // A transposed convolution may have a negative pad.
  bool has_long_rows() const { return window.pad_before[2] >= 0 && suits_long_rows(*this); }

  // Calls visit(tap, channel, column, place), where `place` is in dense weights of the new filter.
  template <class Visit>
  void for_each_weight(const Visit& visit) const {
    const Axes& before = window.pad_before;
    const int64_t half = filter.columns / 2;
    for (const Tap& tap : taps) {
      const int64_t row = (tap.offset[0] + before[0]) * kernel[1] + tap.offset[1] + before[1];
      for (int64_t column = 0; column < filter.columns; ++column) {
        const int64_t at = row * kernel[2] + tap.offset[2] + before[2] + column / half;
        for (int64_t channel = 0; channel < filter.depth; ++channel)
          visit(tap.index, channel, column % half,
                (column * filter.depth + channel) * filter.taps + at);
      }
    }
  }

  std::vector<Tap> taps;
};

bool is_finite(Context& context, const Image& image) {
  std::atomic<bool> finite = true;
  context.parallel_ranges(image.pixels() * image.channels, 1, [&](int64_t i, int64_t end, int) {
    if (!std::all_of(image.data + i, image.data + end, [](float x) { return std::isfinite(x); }))
      finite = false;
  });
  return finite;
}

}  // namespace

bool suits_pixel_pairs(const Convolution& c) {
  // With fewer, making the filter takes longer than it saves.
  constexpr int64_t kFewestPixels = 1024, kFewestProducts = 64;
  constexpr Axes kOnes{1, 1, 1};
  const Filter& f = c.filter;
  return f.groups == 1 && 2 * f.columns <= kPanelWidth && f.depth * f.taps >= kFewestProducts &&
         !c.pairs && !c.epilogue.program && c.window.stride == kOnes &&
         c.window.dilation == kOnes && c.kernel[2] > 2 && c.output.size[2] % 2 == 0 &&
         c.output.pixels() >= kFewestPixels && c.input.pixels() > 0;
}

bool convolve_pixel_pairs(Context& context, const Convolution& c) {
  if (!is_finite(context, c.input)) return false;
  Paired paired(c);
  Filter& f = paired.filter;
  const float* panel = c.filter.pack(context).data;
  auto* weights = context.scratch<float>(f.columns * f.depth * f.taps);
  std::fill_n(weights, f.columns * f.depth * f.taps, 0.0F);
  paired.for_each_weight([&](int64_t tap, int64_t channel, int64_t column, int64_t place) {
    weights[place] = panel[(tap * f.depth + channel) * kPanelWidth + column];
  });
  f = {weights, 1, f.columns, f.depth, f.taps, false, 0, f.depth * f.taps, f.taps, 1};
  float bias[kPanelWidth];
  if (c.epilogue.bias) {
    for (int64_t j = 0; j < f.columns; ++j) bias[j] = c.epilogue.bias[j % c.filter.columns];
    paired.epilogue.bias = bias;
  }
  paired.has_long_rows() ? convolve_long_rows(context, paired) : convolve_directly(context, paired);
  return true;
}

void weight_gradient_of_pixel_pairs(Context& context, const Convolution& c,
                                    const FilterGradient& gradient) {
  const Paired paired(c);
  const Filter& f = paired.filter;
  const FilterGradient wide{context.scratch<float>(f.columns * f.depth * f.taps), f.depth, f.taps};
  paired.has_long_rows() ? weight_gradient_of_long_rows(context, paired, wide)
                         : weight_gradient_directly(context, paired, wide);
  const int64_t size = c.filter.block_size(c.filter.columns, f.depth);
  auto* sums = context.scratch<float>(size);
  std::fill_n(sums, size, 0.0F);
  paired.for_each_weight([&](int64_t tap, int64_t channel, int64_t column, int64_t place) {
    sums[(tap * f.depth + channel) * kPanelWidth + column] += wide.data[place];
  });
  gradient.write({sums, f.depth * kPanelWidth, kPanelWidth}, {0, c.filter.columns}, {0, f.depth});
}

}  // namespace ortbridge::kernels
