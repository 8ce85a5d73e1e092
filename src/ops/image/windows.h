// What the lowerings for images share. An image is [batch, channels, 1 to 3 axes].
#pragma once

#include "ops/registry.h"

namespace ortbridge {

// Our kernels give images channels-last. These views turn them round.
inline Value channels_first(Builder& b, Value x) { return b.move_axis(x, -1, 1); }
inline Value channels_last(Builder& b, Value x) { return b.move_axis(x, 1, -1); }
// Whether the channels of `x` are adjacent in memory, or will be once its producer is fused.
bool is_channels_last(Value x);

// The last `axes` sizes of `shape`.
Shape last_sizes(const Shape& shape, int axes);
inline Shape image_sizes(Value x) { return last_sizes(x.shape(), x.rank() - 2); }
// The type of [batch, sizes..., channels].
Type channels_last_type(DType dtype, const Size& batch, const Shape& sizes, const Size& channels);
// The sizes of such a value.
Shape channels_last_sizes(Value y);
// Adds the batch axis that PyTorch lets a caller leave out.
Value batched(Builder& b, Value x, int axes);
// A vector with a value for each channel, shaped to broadcast over a tensor of `rank`.
Value per_channel(Builder& b, Value values, int rank);
// All axes of a tensor of `rank` but the channels.
Integers all_but_channels(int rank);
// The number of image axes in an operator's name, such as 2 for "aten.avg_pool2d_backward".
int axes_in_name(const Call& call);
// A list argument, of which PyTorch repeats a single value. `otherwise` stands for an empty list.
Integers per_axis(const Call& call, std::string_view name, int axes,
                  const Integers& otherwise = {});

// How a window moves over an image, as in ONNX's attributes.
struct Sliding {
  Integers strides;
  Integers dilations;
  // Before each axis, and then after each.
  Integers pads;

  // From `stride`, `padding` and `dilation`. A pool's stride is its kernel unless it is given.
  static Sliding of(const Call& call, int axes);
  static Sliding of(const Node& node);
  Attributes attributes() const;
  int axes() const { return static_cast<int>(strides.size()); }

  // [places, kernel]: the position that each tap reads, which may lie outside the image.
  Value positions(Builder& b, int axis, const Size& places, const Size& kernel) const;
  // [size, kernel]: the place from which each tap reads a position, or -1 if there is none.
  Value places_reading(Builder& b, int axis, const Size& size, const Size& places,
                       const Size& kernel) const;
};

// `positions`, with -1 for those outside [0, size).
Value inside(Builder& b, Value positions, const Size& size);
// [places, longest window]: the positions of adaptive pooling's windows, filled up with -1.
Value adaptive_positions(Builder& b, const Size& size, const Size& places);

// Replaces `axis` of x by the axes of `positions`. The position -1 gives `fill`.
Value take(Builder& b, Value x, int axis, Value positions, const Operand& fill);
// [batch, channels, places..., all taps], from positions [places, taps] for each axis.
Value take_windows(Builder& b, Value x, const Values& positions, const Operand& fill);
// The sums of `values` at each of `size` places along the last axis. The index -1 names none.
Value sum_at(Builder& b, Value values, Value indices, const Size& size);

}  // namespace ortbridge
