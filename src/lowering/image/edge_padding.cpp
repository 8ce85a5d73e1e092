// Padding by reflection and by replication, and the gradients.
#include <algorithm>

#include "lowering/image/resample.h"

namespace ortbridge {
namespace {

Values edge_padding(Builder& b, const Call& call) {
  const int axes = axes_in_name(call);
  const bool reflects = call.op().starts_with("aten.reflection");
  // PyTorch lists the last axis first.
  const Shape padding = call.sizes("padding");
  const auto before = [&](int axis) { return padding.at(2 * (axes - 1 - axis)); };
  if (prefers_onnx_operator(b, call, axes) &&
      std::ranges::all_of(padding, [](const Size& pad) { return pad.at_least(0); })) {
    Shape pads(2 * (2 + axes), 0);
    for (int a = 0; a < axes; ++a) {
      pads[2 + a] = before(a);
      pads[4 + axes + a] = padding.at(2 * (axes - 1 - a) + 1);
    }
    return {b.onnx("Pad", {call.tensor("self"), b.sizes(pads)}, call.result(),
                   {{"mode", reflects ? "reflect" : "edge"}})};
  }
  return {resample(b, call, axes, [&](int a, const Size& size, const Size& padded) -> Taps {
    const Value position = b.iota(padded, 0, 2) - before(a);
    const Size last = size - 1;
    return {reflects ? last - b.abs(last - b.abs(position)) : b.clamp(position, 0, last)};
  })};
}

const Lowering kEdgePadding({"aten.reflection_pad1d", "aten.reflection_pad2d",
                             "aten.reflection_pad3d", "aten.reflection_pad1d_backward",
                             "aten.reflection_pad2d_backward", "aten.reflection_pad3d_backward",
                             "aten.replication_pad1d", "aten.replication_pad2d",
                             "aten.replication_pad3d", "aten.replication_pad1d_backward",
                             "aten.replication_pad2d_backward", "aten.replication_pad3d_backward"},
                            edge_padding);

}  // namespace
}  // namespace ortbridge
