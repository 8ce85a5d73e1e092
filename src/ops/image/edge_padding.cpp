// Padding by reflection and by replication, and the gradients.
#include <algorithm>

#include "ops/image/resample.h"
#include "ops/reduce/reduction.h"
#include "ops/shape/assembly.h"

namespace ortbridge {
namespace {

// The padding of one axis as slices of it, which take no table. A negative pad cuts.
class SlicedPadding {
 public:
  SlicedPadding(Builder& b, bool reflects, int axis, const Size& before, const Size& after)
      : b_(b),
        reflects_(reflects),
        axis_(axis),
        before_(max(before, 0)),
        after_(max(after, 0)),
        cut_before_(before_ - before),
        cut_after_(after_ - after) {}

  Value forward(Value x, const Size& padded) const {
    const Size& size = x.size(axis_);
    const auto edge = [&](const Range& source, const Size& length) {
      const Value part = b_.slice(x, axis_, source.start, source.length);
      Shape shape = x.shape();
      shape[axis_] = length;
      return reflects_ ? flip(b_, part, {axis_}) : b_.expand(part, shape);
    };
    const Value whole = b_.concat({edge(head(), before_), x, edge(tail(size), after_)}, axis_);
    return b_.slice(whole, axis_, cut_before_, padded);
  }

  Value backward(Value gradient, const Size& size) const {
    gradient = b_.pad(gradient, axis_, cut_before_, cut_after_);
    Value total = b_.slice(gradient, axis_, before_, size);
    const auto add_edge = [&](const Range& target, const Size& start, const Size& length) {
      if (length == 0) return;
      const Value part = b_.slice(gradient, axis_, start, length);
      const Value folded = reflects_ ? flip(b_, part, {axis_}) : sum(b_, part, {axis_}, true);
      total = put_slice(b_, total, b_.slice(total, axis_, target.start, target.length) + folded,
                        axis_, target);
    };
    add_edge(head(), 0, before_);
    add_edge(tail(size), before_ + size, after_);
    return total;
  }

 private:
  // The elements that each edge repeats.
  Range head() const { return reflects_ ? Range{1, before_, 1} : Range{0, 1, 1}; }
  Range tail(const Size& size) const {
    return reflects_ ? Range{size - 1 - after_, after_, 1} : Range{size - 1, 1, 1};
  }

  Builder& b_;
  bool reflects_;
  int axis_;
  Size before_, after_, cut_before_, cut_after_;
};

Value pad_by_slices(Builder& b, const Call& call, int axes, bool reflects) {
  const bool backward = call.has("grad_output");
  const Shape padding = call.sizes("padding");
  Value x = backward ? b.widen(call.tensor("grad_output")) : call.tensor("self");
  for (int a = 0; a < axes; ++a) {
    const int axis = x.rank() - 1 - a;
    const SlicedPadding along(b, reflects, axis, padding.at(2 * a), padding.at(2 * a + 1));
    const Size& size = call.result().shape[axis];
    x = backward ? along.backward(x, size) : along.forward(x, size);
  }
  return x;
}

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
  for (int a = 0; a < axes && !b.target().has_cuda_kernels(); ++a) {
    if (outgrows_tensors(call, a)) return {pad_by_slices(b, call, axes, reflects)};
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
