#include "ops/image/windows.h"

#include <algorithm>

#include "ir/window.h"
#include "ops/index/indexing.h"

namespace ortbridge {

bool is_channels_last(Value x) {
  // An elementwise node takes the order of its operands.
  std::vector<Value> sources{x};
  for (size_t i = 0; i < std::min<size_t>(sources.size(), 32); ++i) {
    const Node* node = sources[i].producer();
    if (node == nullptr || !node->is_primitive()) {
      if (x.size(1) != 1 && window_of(sources[i]).strides[1] == 1) return true;
      continue;
    }
    for (const Value operand : node->inputs) {
      if (operand.shape() == x.shape()) sources.push_back(operand);
    }
  }
  return false;
}

Shape last_sizes(const Shape& shape, int axes) { return {shape.end() - axes, shape.end()}; }

Type channels_last_type(DType dtype, const Size& batch, const Shape& sizes, const Size& channels) {
  Type type{dtype, sizes};
  type.shape.insert(type.shape.begin(), batch);
  type.shape.push_back(channels);
  return type;
}

Shape channels_last_sizes(Value y) { return {y.shape().begin() + 1, y.shape().end() - 1}; }

Value batched(Builder& b, Value x, int axes) {
  return x.rank() == axes + 1 ? b.unsqueeze(x, 0) : x;
}

Value per_channel(Builder& b, Value values, int rank) {
  Shape shape(rank - 1, 1);
  shape[0] = values.numel();
  return b.reshape(values, shape);
}

Integers all_but_channels(int rank) {
  Integers axes{0};
  for (int axis = 2; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

int axes_in_name(const Call& call) { return call.op().at(call.op().find_first_of("123")) - '0'; }

Integers per_axis(const Call& call, std::string_view name, int axes, const Integers& otherwise) {
  Integers values = call.has(name) ? call.integers(name) : Integers();
  if (values.empty()) values = otherwise;
  if (values.size() == 1) values.resize(axes, values[0]);
  unsupported_if(values.size() != axes, "a list that lacks a value for each axis");
  return values;
}

Sliding Sliding::of(const Call& call, int axes) {
  const Integers kernel = call.has("kernel_size") ? call.integers("kernel_size") : Integers{1};
  const Integers before = per_axis(call, "padding", axes, {0});
  Sliding sliding{per_axis(call, "stride", axes, kernel), per_axis(call, "dilation", axes, {1}),
                  before};
  sliding.pads.insert(sliding.pads.end(), before.begin(), before.end());
  unsupported_if(std::ranges::min(sliding.strides) < 1 || std::ranges::min(sliding.dilations) < 1 ||
                     std::ranges::min(before) < 0,
                 "a stride, dilation or padding that is out of range");
  return sliding;
}

Sliding Sliding::of(const Node& node) {
  return {node.integers("strides"), node.integers("dilations"), node.integers("pads")};
}

Attributes Sliding::attributes() const {
  return {{"strides", strides}, {"dilations", dilations}, {"pads", pads}};
}

Value Sliding::positions(Builder& b, int axis, const Size& places, const Size& kernel) const {
  return b.iota(places, 0, 2) * strides[axis] + b.iota(kernel, 1, 2) * dilations[axis] - pads[axis];
}

Value Sliding::places_reading(Builder& b, int axis, const Size& size, const Size& places,
                              const Size& kernel) const {
  const Value start = b.iota(size, 0, 2) + pads[axis] - b.iota(kernel, 1, 2) * dilations[axis];
  const Value place = start / strides[axis];
  return b.where(b.eq(place * strides[axis], start), inside(b, place, places), -1);
}

Value inside(Builder& b, Value positions, const Size& size) {
  return b.where(b.ge(positions, 0) & b.lt(positions, size), positions, -1);
}

Value adaptive_positions(Builder& b, const Size& size, const Size& places) {
  const Size longest = ceil_div(size, places) + (mod(size, places) == 0 ? 0 : 1);
  const Value place = b.iota(places, 0, 2);
  const Value position = place * size / places + b.iota(longest, 1, 2);
  return b.where(b.lt(position * places, (place + 1) * size), position, -1);
}

Value take(Builder& b, Value x, int axis, Value positions, const Operand& fill) {
  Type type = x.type();
  type.shape.insert(type.shape.erase(type.shape.begin() + axis), positions.shape().begin(),
                    positions.shape().end());
  return b.onnx("Gather", {b.pad(x, axis, 0, 1, fill), positions}, type, {{"axis", axis}});
}

Value take_windows(Builder& b, Value x, const Values& positions, const Operand& fill) {
  const int axes = static_cast<int>(positions.size());
  Shape shape{x.size(0), x.size(1)};
  Size taps = 1;
  for (int axis = 0; axis < axes; ++axis) {
    x = b.move_axis(take(b, x, 2 + axis, positions[axis], fill), 3 + axis, -1);
    shape.push_back(positions[axis].size(0));
    taps = taps * positions[axis].size(1);
  }
  shape.push_back(taps);
  return b.reshape(x, shape);
}

Value sum_at(Builder& b, Value values, Value indices, const Size& size) {
  Type type = values.type();
  type.shape.back() = size + 1;
  indices = b.expand(b.where(b.lt(indices, 0), size, indices), values.shape());
  return b.slice(scatter_elements(b, b.zeros(type), values.rank() - 1, indices, values, "add"), -1,
                 0, size);
}

}  // namespace ortbridge
