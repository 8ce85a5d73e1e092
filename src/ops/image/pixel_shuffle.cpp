// Moves between channels and blocks of pixels. An image that is channels-last stays so.
#include "ops/image/windows.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

Values shuffle(Builder& b, const Call& call) {
  constexpr int64_t kFewestChannels = 8;
  const Value x = call.tensor("self");
  const bool spreads = call.is("aten.pixel_shuffle");
  const Shape& result = call.result().shape;
  const Shape &fine = spreads ? result : x.shape(), &coarse = spreads ? x.shape() : result;
  unsupported_if(x.rank() != 4, "anything but a batch of images");
  const int64_t side = call.integer(call.name_at(1));
  const Size &n = coarse[0], &c = fine[1], &h = coarse[2], &w = coarse[3];
  const Integers order = spreads ? Integers{0, 1, 4, 2, 5, 3} : Integers{0, 1, 3, 5, 2, 4};
  if (!b.target().has_our_kernels() || !c.at_least(kFewestChannels) || !is_channels_last(x)) {
    const Shape parts = spreads ? Shape{n, c, side, side, h, w} : Shape{n, c, h, side, w, side};
    return {b.reshape(b.transpose(b.reshape(x, parts), order), result)};
  }
  const Shape parts = spreads ? Shape{n, h, w, c, side, side} : Shape{n, h, side, w, side, c};
  const Value moved = b.transpose(b.reshape(channels_last(b, x), parts), order);
  return {channels_first(b, b.reshape(moved, {n, result[2], result[3], result[1]}))};
}

const Lowering kShuffle({"aten.pixel_shuffle", "aten.pixel_unshuffle"}, shuffle);

}  // namespace
}  // namespace ortbridge
