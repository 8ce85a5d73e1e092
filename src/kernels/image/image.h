// Channels-last images, and the windows that convolution and pooling slide over them.
#pragma once

#include <array>

#include "kernels/core/operator.h"

namespace ortbridge::kernels {

// Depth, height and width. Images with fewer axes lack the first ones.
using Axes = std::array<int64_t, 3>;

constexpr int64_t volume(const Axes& size) { return size[0] * size[1] * size[2]; }

// `count` values from `first` as the last axes, with `fill` before them.
Axes last_axes(const int64_t* first, int count, int64_t fill);

// A dense array [batch, depth, height, width, channels].
struct Image {
  float* data = nullptr;
  int64_t batch = 0;
  Axes size{};
  int64_t channels = 0;
  // In place of `data`, if the elements are bfloat16.
  const uint16_t* halves = nullptr;

  int64_t pixels() const { return batch * volume(size); }
  int64_t offset(int64_t sample, const Axes& at) const {
    return (((sample * size[0] + at[0]) * size[1] + at[1]) * size[2] + at[2]) * channels;
  }
  bool contains(int axis, int64_t at) const { return at >= 0 && at < size[axis]; }
  bool contains(const Axes& at) const {
    return contains(0, at[0]) && contains(1, at[1]) && contains(2, at[2]);
  }
  bool has_shape_of(const Image& other) const {
    return batch == other.batch && size == other.size && channels == other.channels;
  }
  // [batch, the last `axes` sizes, channels].
  Dims shape(int axes) const;
};

// How many axes follow the batch and the channels. Throws unless that is 1 to 3.
int image_axes(const Tensor& tensor);
// The same elements as `tensor`, which is [batch, channels, ...], with the channels moved last.
Tensor channels_last(const Tensor& tensor);
// Input `index`, which is [batch, channels, `axes` sizes]. It is copied unless it is channels-last.
Image input_image(Context& context, int index, int axes, DType dtype = DType::float32);
// Allocates output 0 with the shape of `image`.
Image output_image(Context& context, Image image, int axes);
// Input `index`, which is an int64 vector of `axes` sizes.
Axes input_sizes(Context& context, int index, int axes);

// Walks the points of [batch, size] in memory order.
struct Cursor {
  Cursor(const Axes& size, int64_t index) : size(size) {
    for (int axis = 2; axis >= 0; --axis) {
      at[axis] = index % size[axis];
      index /= size[axis];
    }
    sample = index;
  }
  void advance() {
    for (int axis = 2; axis >= 0; --axis) {
      if (++at[axis] < size[axis]) return;
      at[axis] = 0;
    }
    ++sample;
  }

  Axes size;
  Axes at{};
  int64_t sample = 0;
};

// ONNX's attributes `strides`, `dilations` and `pads`.
struct Sliding {
  explicit Sliding(const AttributeReader& attributes);
  // The number of places that a window of `kernel` takes in an image of `size`.
  Axes places(const Axes& size, const Axes& kernel, bool ceil_mode = false) const;

  int axes = 0;
  Axes stride{};
  Axes dilation{};
  Axes pad_before{};
  Axes pad_after{};
};

// `count` integers of the attribute `name`, each at least `least` and small enough to multiply.
std::vector<int64_t> window_attribute(const AttributeReader& attributes, IntegersName name,
                                      int count, int64_t least);

}  // namespace ortbridge::kernels
