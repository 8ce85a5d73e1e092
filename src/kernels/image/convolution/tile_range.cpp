#include "kernels/image/convolution/tile_range.h"

#include <atomic>
#include <limits>

#include "kernels/core/simd.h"
#include "kernels/image/convolution/winograd_transforms.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/convolution/tile_range.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;

// The largest magnitude among each pixel's channels, which fill a vector at least. A NaN may go
// unseen, as the transforms notice that themselves.
template <class T>
void pixel_peaks(const T* data, int64_t pixels, int64_t channels, float* peaks) {
  for (int64_t p = 0; p < pixels; ++p, data += channels) {
    Vector even = hn::Abs(load(data + channels - kLanes));
    Vector odd = hn::Abs(load(data + std::max<int64_t>(channels - 2 * kLanes, 0)));
    for (int64_t c = 0; c + 2 * kLanes < channels; c += 2 * kLanes) {
      even = hn::Max(even, hn::Abs(load(data + c)));
      odd = hn::Max(odd, hn::Abs(load(data + c + kLanes)));
    }
    peaks[p] = hn::ReduceMax(Tag(), hn::Max(even, odd));
  }
}

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels::winograd {
namespace {

struct Extent {
  float least = std::numeric_limits<float>::infinity();
  float most = 0;

  void add(float peak) {
    least = std::min(least, peak);
    most = std::max(most, peak);
  }
  bool is_narrow() const { return most <= kWidestRange * least; }
};

// `peaks` has one channel. The tile's first window is number `first`.
bool is_narrow_tile(const Image& peaks, int64_t sample, const Axes& first, const Axes& shift) {
  constexpr int64_t kSide = kTile + 2;
  float across[kSide][kTile];
  Extent extent;
  for (int64_t i = 0; i < kSide; ++i) {
    float row[kSide];
    for (int64_t j = 0; j < kSide; ++j) {
      const Axes at{0, first[1] + i - shift[1], first[2] + j - shift[2]};
      row[j] = peaks.contains(at) ? peaks.data[peaks.offset(sample, at)] : 0;
      extent.most = std::max(extent.most, row[j]);
    }
    for (int64_t j = 0; j < kTile; ++j) across[i][j] = std::max({row[j], row[j + 1], row[j + 2]});
  }
  for (int64_t i = 0; i < kTile; ++i) {
    for (int64_t j = 0; j < kTile; ++j) {
      extent.add(std::max({across[i][j], across[i + 1][j], across[i + 2][j]}));
    }
  }
  return extent.is_narrow();
}

}  // namespace

bool has_narrow_tiles(Context& context, const Image& image, const Axes& windows,
                      const Axes& shift) {
  const Image peaks{context.scratch<float>(image.pixels()), image.batch, image.size, 1};
  std::vector<Extent> shares(context.workers());
  context.parallel_ranges(
      image.pixels(), image.channels, [&](int64_t begin, int64_t end, int worker) {
        const int64_t start = begin * image.channels;
        if (image.halves) {
          ORTBRIDGE_DISPATCH(pixel_peaks<uint16_t>)(image.halves + start, end - begin,
                                                    image.channels, peaks.data + begin);
        } else {
          ORTBRIDGE_DISPATCH(pixel_peaks<float>)(image.data + start, end - begin, image.channels,
                                                 peaks.data + begin);
        }
        Extent extent = shares[worker];
        for (int64_t p = begin; p < end; ++p) extent.add(peaks.data[p]);
        shares[worker] = extent;
      });
  Extent whole;
  for (const Extent& share : shares) {
    whole = {std::min(whole.least, share.least), std::max(whole.most, share.most)};
  }
  const auto all_meet_the_image = [&](int axis) {
    return shift[axis] < 3 && windows[axis] - shift[axis] <= image.size[axis];
  };
  if (whole.is_narrow() && all_meet_the_image(1) && all_meet_the_image(2)) return true;
  // Where the image is smaller than a tile, or is cropped, tiles hold pixels that no window sees.
  if (std::min(windows[1], windows[2]) < kTile || std::min(shift[1], shift[2]) < 0) return false;

  constexpr int64_t kTileCost = 256;
  const Axes grid = tile_grid({.size = windows});
  std::atomic<bool> narrow = true;
  context.parallel_ranges(image.batch * volume(grid), kTileCost,
                          [&](int64_t begin, int64_t end, int) {
                            Cursor tile(grid, begin);
                            for (int64_t t = begin; t < end && narrow; ++t, tile.advance()) {
                              // A last tile moves back to be whole: a filter's gradient has taps
                              // that miss the border.
                              const Axes first{0, std::min(tile.at[1] * kTile, windows[1] - kTile),
                                               std::min(tile.at[2] * kTile, windows[2] - kTile)};
                              if (!is_narrow_tile(peaks, tile.sample, first, shift)) narrow = false;
                            }
                          });
  return narrow;
}

}  // namespace ortbridge::kernels::winograd
#endif
