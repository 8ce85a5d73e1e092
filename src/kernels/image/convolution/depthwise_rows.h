// A depthwise convolution, seen one row of the output at a time.
#pragma once

#include "kernels/image/convolution/problem.h"

namespace ortbridge::kernels::depthwise {

// A tap as one row of points sees it.
struct RowTap {
  int64_t input;   // From the input's start, for point 0 of the row.
  int64_t weight;  // From the panel's start.
  Range inside;    // The points at which it lies inside the image.
  int64_t member;  // Which input channel of each group it reads.
};

// Some points of one row of a phase.
struct Row {
  Range points;
  int64_t index = 0;   // Of the first of them, among all of the phase.
  int64_t output = 0;  // From the output's start, for point 0.
  int64_t input_step = 0;
  int64_t output_step = 0;
  std::vector<RowTap> taps;
};

// The usual filters have a few adjacent taps in each row, so neighbouring points share most of
// their pixels. These loops load each pixel once.
class SlidingWindows {
 public:
  SlidingWindows(const Convolution& problem, const Phase& phase);

  // How many channels, from the first on, it serves. That is none for a filter of another kind.
  int64_t channels() const { return channels_; }
  void convolve(const Row& row) const;
  // Adds to `sums`, which is [tap, channels rounded up to 16]. Gives how many of the row's points
  // it took, from the first on.
  int64_t sum(const Row& row, float* sums) const;

  // A few points, and the pixels that each row of the filter reads for them.
  struct Block;
  using Loop = void (*)(const Convolution&, const Block&, float* sums);

 private:
  void for_each_block(const Row& row, int64_t count, Loop loop, float* sums) const;

  const Convolution& c_;
  int64_t width_ = 0;  // Taps in a row of the filter.
  int64_t stride_;
  int64_t first_offset_ = 0;
  int64_t points_ = 0;
  int64_t channels_ = 0;
  Loop convolve_ = nullptr;
  Loop sum_ = nullptr;
  std::vector<float> zeros_;
};

}  // namespace ortbridge::kernels::depthwise
