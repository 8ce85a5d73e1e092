#include "kernels/core/simd.h"
#include "kernels/image/convolution/depthwise_rows.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/convolution/sliding_windows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/convolution/epilogue-inl.h"

#ifndef ORTBRIDGE_SLIDING_WINDOWS_TYPES
#define ORTBRIDGE_SLIDING_WINDOWS_TYPES
namespace ortbridge::kernels::depthwise {

struct SlidingWindows::Block {
  static constexpr int kMostRows = 9;
  static constexpr int kMostPixels = 21;

  Block(const Row& row, int64_t channels, int64_t filter_rows)
      : row(row), channels(channels), filter_rows(filter_rows) {}

  const Row& row;
  int64_t channels;
  int64_t filter_rows;
  int64_t output;  // From the output's start.
  int64_t count;
  // So many blocks in a row are alike, but for their place.
  int64_t repeats;
  // One that lies outside the image is zeros.
  const float* pixels[kMostRows][kMostPixels];
};

struct Loops {
  SlidingWindows::Loop convolve = nullptr;
  SlidingWindows::Loop sum = nullptr;
  int64_t lanes = 1;
};

}  // namespace ortbridge::kernels::depthwise
#endif

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;
using depthwise::Loops;
using depthwise::RowTap;
using Block = depthwise::SlidingWindows::Block;

// Calls visit(pixel, point, tap) for each product of one filter row.
template <int Width, int Stride, int Points, class Visit>
HWY_INLINE void slide(const float* const* pixels, int64_t channel, const Visit& visit) {
#pragma GCC unroll 24
  for (int i = 0; i < (Points - 1) * Stride + Width; ++i) {
    const Vector pixel = load(pixels[i] + channel);
#pragma GCC unroll 7
    for (int k = 0; k < Width; ++k) {
      if (i >= k && (i - k) % Stride == 0 && (i - k) / Stride < Points)
        visit(pixel, (i - k) / Stride, k);
    }
  }
}

// The lowest row of the next block is all of it that earlier rows have not brought into the cache.
template <int Count>
HWY_INLINE void fetch_next(const Block& block, int64_t channels, int64_t from) {
  if (block.filter_rows == 0) return;
  const float* const* lowest = block.pixels[block.filter_rows - 1];
  const uintptr_t ahead = (Count * channels + from) * sizeof(float);
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end of the image.
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(lowest[i]) + ahead), 0,
                       2);
  }
}

// Calls visit(channel, the offset from each of the block's pixels, the offset in the output).
template <int Points, int Stride, class Visit>
HWY_INLINE void for_each_vector(const Convolution& c, const Block& block, const Visit& visit) {
  const int64_t channels = c.input.channels;
  for (int64_t i = 0; i < block.repeats; ++i) {
    const int64_t from = i * Points * Stride * channels;
    const int64_t at = block.output + i * Points * block.row.output_step;
    for (int64_t channel = 0; channel < block.channels; channel += kLanes) {
      if (channel % kPanelWidth == 0) fetch_next<Points * Stride>(block, channels, from + channel);
      visit(channel, from + channel, at + channel);
    }
  }
}

template <int Width, int Stride, int Points>
void convolve_block(const Convolution& c, const Block& block, float* /*sums*/) {
  const ConvEpilogue epilogue = c.epilogue;
  const int64_t step = block.row.output_step, count = block.count, taps = c.filter.taps;
  const bool is_plain = epilogue.is_bias_and_clamp() && count == Points;
  float* output = c.output.data;
  for_each_vector<Points, Stride>(
      c, block, [&](int64_t channel, int64_t from, int64_t at) HWY_ATTR {
        const float* weights =
            c.filter.data + channel / kPanelWidth * kPanelWidth * taps + channel % kPanelWidth;
        Vector sums[Points];
#pragma GCC unroll 8
        for (Vector& sum : sums) sum = epilogue.bias ? load(epilogue.bias + channel) : splat(0);
        const RowTap* tap = block.row.taps.data();
        for (int64_t r = 0; r < block.filter_rows; ++r, tap += Width) {
          Vector row[Width];
#pragma GCC unroll 7
          for (int k = 0; k < Width; ++k) row[k] = load(weights + tap[k].weight);
          slide<Width, Stride, Points>(block.pixels[r], from, [&](Vector x, int p, int k) HWY_ATTR {
            sums[p] = hn::MulAdd(x, row[k], sums[p]);
          });
        }
        if (is_plain) {
#pragma GCC unroll 8
          for (int p = 0; p < Points; ++p)
            store(clamp(sums[p], epilogue.low, epilogue.high), output + at + p * step);
          return;
        }
        HWY_ALIGN float spilled[Points * kLanes];
#pragma GCC unroll 8
        for (int p = 0; p < Points; ++p) store(sums[p], spilled + p * kLanes);
        for (int64_t p = 0; p < count; ++p) {
          store(finish(epilogue, load(spilled + p * kLanes), at + p * step, kLanes),
                output + at + p * step);
        }
      });
}

template <int Width, int Stride, int Points>
void sum_block(const Convolution& c, const Block& block, float* all_sums) {
  const int64_t channels = c.output.channels, panels = ceil_div(channels, kPanelWidth);
  for_each_vector<Points, Stride>(
      c, block, [&](int64_t channel, int64_t from, int64_t at) HWY_ATTR {
        Vector dy[Points];
#pragma GCC unroll 8
        for (int p = 0; p < Points; ++p) {
          dy[p] = load(c.output.data + at + p * channels);
          __builtin_prefetch(c.output.data + at + (Points + p) * channels, 0, 2);
        }
        const RowTap* tap = block.row.taps.data();
        for (int64_t r = 0; r < block.filter_rows; ++r, tap += Width) {
          Vector sums[Width];
#pragma GCC unroll 7
          for (Vector& sum : sums) sum = splat(0);
          slide<Width, Stride, Points>(block.pixels[r], from, [&](Vector x, int p, int k) HWY_ATTR {
            sums[k] = hn::MulAdd(x, dy[p], sums[k]);
          });
#pragma GCC unroll 7
          for (int k = 0; k < Width; ++k) {
            float* to = all_sums + tap[k].weight * panels + channel;
            store(hn::Add(load(to), sums[k]), to);
          }
        }
      });
}

template <int Width, int Stride>
Loops loops_of(int64_t points) {
  if (points == 7) return {convolve_block<Width, Stride, 7>, sum_block<Width, Stride, 7>, kLanes};
  return {convolve_block<Width, Stride, 8>, sum_block<Width, Stride, 8>, kLanes};
}

}  // namespace

// The gradient of a strided convolution has phases of 1 to 4 taps.
Loops sliding_loops(int64_t width, int64_t stride, int64_t points) {
  if (stride == 1 && width == 1) return loops_of<1, 1>(points);
  if (stride == 1 && width == 2) return loops_of<2, 1>(points);
  if (stride == 1 && width == 3) return loops_of<3, 1>(points);
  if (stride == 1 && width == 4) return loops_of<4, 1>(points);
  if (stride == 1 && width == 5) return loops_of<5, 1>(points);
  if (stride == 1 && width == 7) return loops_of<7, 1>(points);
  if (stride == 2 && width == 3) return loops_of<3, 2>(points);
  if (stride == 2 && width == 5) return loops_of<5, 2>(points);
  return {};
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels::depthwise {

SlidingWindows::SlidingWindows(const Convolution& problem, const Phase& phase)
    : c_(problem), stride_(phase.input_step[2]) {
  if (c_.depthwise != 1 || c_.window.dilation[2] != 1 || phase.taps.empty()) return;
  const Axes& first = phase.taps[0].offset;
  width_ = std::ranges::count_if(phase.taps, [&](const Tap& tap) {
    return tap.offset[0] == first[0] && tap.offset[1] == first[1];
  });
  if (std::ssize(phase.taps) > width_ * Block::kMostRows) return;
  first_offset_ = first[2];
  points_ =
      round_up(phase.count[2], 7) < round_up(phase.count[2], 8) || phase.count[2] % 7 == 0 ? 7 : 8;
  const Loops loops = ORTBRIDGE_DISPATCH(sliding_loops)(width_, stride_, points_);
  if (loops.convolve == nullptr) return;
  convolve_ = loops.convolve;
  sum_ = loops.sum;
  channels_ = c_.output.channels / loops.lanes * loops.lanes;
  zeros_.resize(channels_);
}

void SlidingWindows::for_each_block(const Row& row, int64_t count, Loop loop, float* sums) const {
  Block block(row, channels_, std::ssize(row.taps) / width_);
  const int64_t pixels = (points_ - 1) * stride_ + width_, step = c_.input.channels;
  for (int64_t done = 0; done < count; done += points_ * block.repeats) {
    const int64_t first = row.points.first + done;
    block.output = row.output + first * row.output_step;
    block.count = std::min(points_, count - done);
    const int64_t x = first * stride_ + first_offset_;
    const int64_t begin = std::clamp<int64_t>(-x, 0, pixels);
    const int64_t end = std::clamp<int64_t>(c_.input.size[2] - x, begin, pixels);
    block.repeats = 1;
    if (begin == 0 && end == pixels && block.count == points_) {
      block.repeats = std::min((count - done) / points_,
                               (c_.input.size[2] - x - pixels) / (points_ * stride_) + 1);
    }
    for (int64_t r = 0; r < block.filter_rows; ++r) {
      const int64_t start = row.taps[r * width_].input + first * row.input_step;
      const float** to = block.pixels[r];
      for (int64_t i = 0; i < begin; ++i) to[i] = zeros_.data();
      for (int64_t i = begin; i < end; ++i) to[i] = c_.input.data + (start + i * step);
      for (int64_t i = end; i < pixels; ++i) to[i] = zeros_.data();
    }
    loop(c_, block, sums);
  }
}

void SlidingWindows::convolve(const Row& row) const {
  if (channels_ > 0) for_each_block(row, row.points.count, convolve_, nullptr);
}

int64_t SlidingWindows::sum(const Row& row, float* sums) const {
  if (channels_ == 0) return 0;
  const int64_t count = row.points.count / points_ * points_;
  for_each_block(row, count, sum_, sums);
  return count;
}

}  // namespace ortbridge::kernels::depthwise
#endif
