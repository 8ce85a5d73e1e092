// What moves pixels between images and the tile product.
#pragma once

#include "kernels/image/convolution/problem.h"

namespace ortbridge::kernels {

// The input of one phase as a matrix, with a row [tap, channel] for each point. Only the block in
// use is ever stored, so it stays in the cache.
class Patches {
 public:
  Patches(const Image& image, const Phase& phase);

  // The floats that a row of `channels` channels takes in a buffer. It is an odd number of cache
  // lines, so that a walk down a column uses every set of the cache.
  int64_t row_size(int64_t channels) const {
    return (ceil_div(channels * phase.taps.size(), kPanelWidth) | 1) * kPanelWidth;
  }
  // `buffer` holds points.count rows and 16 floats more.
  Matrix copy(Range points, Range channels, float* buffer) const;
  // The same, but with no copy if the image is that matrix already, as for a 1x1 filter.
  Matrix gather(Range points, Range channels, float* buffer) const;
  // For one tap: the same, times `scale`, which has a row of channels for each sample.
  Matrix scaled(Range points, Range channels, const float* scale, float* buffer) const;
  // Roughly what they read.
  Upcoming memory(Range points, Range channels) const;

  // Taps that are neighbours in memory, `offset` floats from the point.
  struct Run {
    int64_t offset;
    int64_t taps;
  };

  const Image& image;
  const Phase& phase;
  Axes lowest{};
  Axes highest{};
  std::vector<Run> runs;

 private:
  bool in_place_ = false;
};

// Applies the epilogue, but for the bias, to `sums`, a row for each point, and writes their pixels.
void finish_points(const ConvEpilogue& epilogue, const Image& output, const Phase& phase,
                   Range points, Range channels, const Matrix& sums);

}  // namespace ortbridge::kernels
