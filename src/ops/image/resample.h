// Linear maps of an image that treat each axis by itself.
#pragma once

#include "ops/image/windows.h"

namespace ortbridge {

// Along one axis, output i is the sum over j of input[positions[i, j]] * weights[i, j].
struct Taps {
  // The position -1 is no tap.
  Value positions;
  // They broadcast to the positions. Null stands for ones.
  Value weights;
};

using TapsOfAxis = std::function<Taps(int axis, const Size& inputs, const Size& outputs)>;

// Lowers a call that maps the last `axes` axes of `self` to its result's. If the call has a
// `grad_output`, it is the gradient of such a call, and gets the transposed map.
Value resample(Builder& b, const Call& call, int axes, const TapsOfAxis& taps_of);

// `x` is an image. With `transposed`, taps say where each input goes. `sizes` are the result's.
Value resample(Builder& b, Value x, const std::vector<Taps>& taps, const Shape& sizes,
               bool transposed);

// Whether a table of taps for an axis could be large, and larger than the call's tensors.
bool outgrows_tensors(const Call& call, int axis_from_end);
// Which of the last `axes` axes is for resample_line: a long one, beside others of size 1.
std::optional<int> long_line(const Builder& b, const Call& call, int axes);
// The same as `resample`, with no table. kernels/image/resample_line.cpp has the attributes.
Value resample_line(Builder& b, const Call& call, int axes, Attributes attributes, Value step = {});

// Whether the call is better off with ONNX's own operator for it, where that is exact.
bool prefers_onnx_operator(const Builder& b, const Call& call, int axes);

}  // namespace ortbridge
