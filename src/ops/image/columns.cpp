// im2col and col2im, which are torch.nn's Unfold and Fold. Each is the other's gradient.
#include "ops/image/resample.h"

namespace ortbridge {
namespace {

// With the columns arranged as [taps * places] along each axis, both are maps of single axes.
struct Columns {
  Columns(Builder& b, const Call& call, const Shape& image) {
    const Sliding sliding = Sliding::of(call, 2);
    const Integers kernel = per_axis(call, "kernel_size", 2);
    split = {image.size() == 4 ? image[0] : 1, image[image.size() - 3]};
    for (int a = 0; a < 2; ++a) {
      const Size size = last_sizes(image, 2)[a];
      const Size room = size + 2 * sliding.pads[a] - (kernel[a] - 1) * sliding.dilations[a] - 1;
      const Size places = floor_div(room, sliding.strides[a]) + 1;
      const Value positions = inside(b, sliding.positions(b, a, places, kernel[a]), size);
      sizes.push_back(places * kernel[a]);
      taps.push_back({b.reshape(b.swap_axes(positions, 0, 1), {sizes.back(), 1})});
      split.insert(split.end(), {kernel[a], places});
    }
  }

  std::vector<Taps> taps;
  Shape sizes;
  // [batch, channels, taps, places, taps, places]
  Shape split;
};

Values im2col(Builder& b, const Call& call) {
  const Value x = batched(b, call.tensor("self"), 2);
  const Columns columns(b, call, x.shape());
  const Value y =
      b.reshape(resample(b, b.widen(x), columns.taps, columns.sizes, false), columns.split);
  return {b.reshape(b.swap_axes(y, 3, 4), call.result().shape)};
}

Values col2im(Builder& b, const Call& call) {
  const Shape& shape = call.result().shape;
  const Columns columns(b, call, shape);
  Value x = b.widen(call.tensor("self"));
  if (x.dtype() == DType::boolean) x = b.cast(x, DType::float32);
  x = b.swap_axes(b.reshape(x, permuted(columns.split, {0, 1, 2, 4, 3, 5})), 3, 4);
  x = b.reshape(x, {x.size(0), x.size(1), columns.sizes[0], columns.sizes[1]});
  return {b.reshape(resample(b, x, columns.taps, last_sizes(shape, 2), true), shape)};
}

const Lowering kIm2col({"aten.im2col"}, im2col);
const Lowering kCol2im({"aten.col2im"}, col2im);

}  // namespace
}  // namespace ortbridge
