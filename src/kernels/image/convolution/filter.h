// A convolution's weights: PyTorch's order in, the tile product's order out, and back.
#pragma once

#include "kernels/core/operator.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  int64_t end() const { return first + count; }
  // Piece `index` when the range is cut every `step`.
  Range piece(int64_t index, int64_t step) const {
    return {first + index * step, std::min(step, count - index * step)};
  }
};

// The step that cuts `count` into even pieces of at most about `most`, a multiple of `unit`.
constexpr int64_t even_step(int64_t count, int64_t most, int64_t unit) {
  return round_up(ceil_div(count, ceil_div(count, std::max(most, unit))), unit);
}

// Weights as [panel of 16 columns, tap, input channel, 16].
struct FilterBlock {
  const float* data = nullptr;
  int64_t tap_stride = 0;
  int64_t panel_stride = 0;

  Panels panels() const { return {data, kPanelWidth, panel_stride}; }
};

// Weights [groups, columns, depth, taps]: each group makes `columns` channels from `depth`.
struct Filter {
  const float* data = nullptr;
  int64_t groups = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  int64_t taps = 0;
  // If so, `data` is one FilterBlock a group and the strides mean nothing.
  bool packed = false;
  int64_t group_stride = 0;
  int64_t column_stride = 0;
  int64_t depth_stride = 0;
  int64_t tap_stride = 0;
  // In place of `data`, if the weights are bfloat16. Packed, they lie in pairs of input channels.
  const uint16_t* halves = nullptr;

  int64_t block_size(int64_t columns, int64_t depth) const {
    return packed_size(depth * taps, columns);
  }
  // Some columns, from a multiple of 16, and some input channels. Unless the filter is packed
  // float32, they are copied to `buffer`, which holds block_size floats.
  FilterBlock block(int64_t group, Range columns, Range channels, float* buffer) const;
  // What `block` reads, as runs of floats. It is empty if it has no such simple form.
  Upcoming memory(int64_t group, Range columns, Range channels) const;
  // Packs all of the filter as float32 into `target`, or into scratch memory if that is null.
  Filter pack(Context& context, float* target = nullptr) const;
  // The same for bfloat16 weights. The result's elements are pairs, so it has half the depth.
  Filter pack_pairs(Context& context, float* target = nullptr) const;

 private:
  // The packed bfloat16 weights, with each pair taken for a float32.
  Filter as_pairs() const;
};

// Sums [tap, input channel, column], whose rows are padded to a multiple of 16 columns.
struct FilterSums {
  float* data = nullptr;
  int64_t tap_stride = 0;
  int64_t channel_stride = 0;
};

// Dense weights to be written: [column, input channel, tap], or [column, tap, input channel].
struct FilterGradient {
  float* data = nullptr;
  int64_t depth = 0;
  int64_t taps = 0;
  bool channels_last = false;
  // To the nearest bfloat16. They are still stored as float32.
  bool rounded = false;

  void write(const FilterSums& sums, Range columns, Range channels) const;
  // What `write` writes.
  Upcoming memory(Range columns, Range channels) const;
};

// Adds `parts` arrays of `size` floats, a multiple of 16, that lie `stride` apart into the first.
void add_parts(float* first, int64_t size, int64_t parts, int64_t stride);

}  // namespace ortbridge::kernels
