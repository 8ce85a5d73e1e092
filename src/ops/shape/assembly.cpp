// Operators that put a tensor together from the elements of others.
#include "ops/shape/assembly.h"

#include <algorithm>

#include "ops/definition.h"
#include "ops/index/indexing.h"

namespace ortbridge {
namespace {

const Define kConcat("Concat", {.standard =
                                    [](Builder& b, const Node& node) {
                                      return Values{b.onnx("Concat", node.inputs,
                                                           node.output().type(), node.attributes)};
                                    },
                                .has_kernel = always});

Values cat(Builder& b, const Call& call) {
  const Type& type = call.result();
  const int axis = call.axis("dim", static_cast<int>(type.shape.size()));
  Values parts;
  for (Value part : call.tensors("tensors")) {
    if (call.is("aten.stack")) part = b.unsqueeze(part, axis);
    // An empty vector may stand beside tensors of any rank.
    if (part.shape() != Shape{0}) parts.push_back(b.cast(part, type.dtype));
  }
  constexpr size_t kMostLaunches = 8;
  unsupported_if(b.target().has_cuda_kernels() && parts.size() > kMostLaunches,
                 "so many parts, which PyTorch joins in one launch");
  return {b.concat(parts, axis)};
}
const Lowering kCat({"aten.cat.default", "aten.stack", "prims.cat"}, cat);

Shape resized(Shape shape, int axis, const Size& size) {
  shape[axis] = size;
  return shape;
}

// The operand that a view's gradient or scatter writes into, and what it writes.
std::pair<Value, Value> base_and_part(Builder& b, const Call& call) {
  if (call.has("grad_output")) return {b.zeros(call.result()), call.tensor("grad_output")};
  return {call.tensor("self"), call.tensor("src")};
}

Values slice_scatter(Builder& b, const Call& call) {
  const auto [base, part] = base_and_part(b, call);
  const int axis = call.axis("dim", base.rank());
  Range range = slice_range(call, base.size(axis));
  if (part.rank() == base.rank() && part.size(axis) != 1) range.length = part.size(axis);
  return {put_slice(b, base, part, axis, range)};
}
const Lowering kSliceScatter({"aten.slice_scatter", "aten.slice_backward"}, slice_scatter);

Values select_scatter(Builder& b, const Call& call) {
  const auto [base, part] = base_and_part(b, call);
  const int axis = call.axis("dim", base.rank());
  const Size index = wrapped_index(call.size("index"), base.size(axis));
  const Value spread = b.expand(part, b.select(base, axis, index).shape());
  return {put_slice(b, base, b.unsqueeze(spread, axis), axis, {index, 1, 1})};
}
const Lowering kSelectScatter({"aten.select_scatter", "aten.select_backward"}, select_scatter);

// `base` with `part` in the place of a window over its elements in row-major order.
Value put_window(Builder& b, Value base, const Window& window, Value part) {
  if (product(window.sizes) == 0) return base;
  Value index = b.tensor(window.offset, DType::int64);
  const int rank = static_cast<int>(window.sizes.size());
  for (int d = 0; d < rank; ++d) {
    index = index + b.iota(window.sizes[d], d, rank) * window.strides[d];
  }
  const Value flat = b.flatten(base);
  const Value values = b.flatten(b.expand(b.cast(part, base.dtype()), window.sizes));
  return b.reshape(b.onnx("ScatterElements", {flat, b.flatten(index), values}, flat.type()),
                   base.shape());
}

Values diagonal_scatter(Builder& b, const Call& call) {
  const auto [base, part] = base_and_part(b, call);
  if (part.numel() == 0) return {base};
  return {put_window(b, base, diagonal_window(base, call, part.shape()), part)};
}
const Lowering kDiagonalScatter({"aten.diagonal_scatter", "aten.diagonal_backward"},
                                diagonal_scatter);

Values as_strided_scatter(Builder& b, const Call& call) {
  const Storage storage = storage_of(b, call, "self");
  const Window window{storage.elements, storage.offset, call.sizes("size"), call.sizes("stride")};
  return {b.transpose(put_window(b, storage.elements, window, call.tensor("src")),
                      inverse_permutation(storage.order))};
}
const Lowering kAsStridedScatter({"aten.as_strided_scatter", "prims.as_strided_scatter"},
                                 as_strided_scatter);

Values constant_pad(Builder& b, const Call& call) {
  Value x = call.tensor("self");
  const Shape pads = call.sizes("pad");
  const Value fill = call.operand("value", x.dtype());
  for (int i = 0; 2 * i < pads.size(); ++i) {
    const int axis = x.rank() - 1 - i;
    const Size cut_before = max(-pads[2 * i], 0);
    const Size cut_after = max(-pads[2 * i + 1], 0);
    x = b.pad(x, axis, pads[2 * i] + cut_before, pads[2 * i + 1] + cut_after, fill);
    x = b.slice(x, axis, cut_before, call.result().shape[axis]);
  }
  return {x};
}
const Lowering kConstantPad({"aten.constant_pad_nd"}, constant_pad);

const Lowering kFlip({"aten.flip", "prims.rev"}, [](Builder& b, const Call& call) {
  return Values{flip(b, call.tensor(call.name_at(0)), call.integers("dims"))};
});

Values roll(Builder& b, const Call& call) {
  const Shape shifts = call.sizes("shifts");
  Integers axes = call.integers("dims");
  Value x = call.tensor("self");
  if (axes.empty() || x.rank() == 0) {
    x = b.flatten(x);
    axes = {0};
  }
  unsupported_if(axes.size() != shifts.size(), "shifts that do not match the dimensions");
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = normal_axis(axes[i], x.rank());
    const Size size = x.size(axis);
    const Size shift = mod(shifts[i], max(size, 1));
    x = b.concat({b.slice(x, axis, size - shift, shift), b.slice(x, axis, 0, size - shift)}, axis);
  }
  return {b.reshape(x, call.result().shape)};
}
const Lowering kRoll({"aten.roll"}, roll);

Values repeat(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Shape counts = call.sizes("repeats");
  Shape single;
  Shape all;
  for (int d = 0; d < counts.size(); ++d) {
    const int axis = d + x.rank() - static_cast<int>(counts.size());
    const Size size = axis >= 0 ? x.size(axis) : 1;
    if (counts[d] != 1) {
      single.emplace_back(1);
      all.push_back(counts[d]);
    }
    single.push_back(size);
    all.push_back(size);
  }
  return {b.reshape(b.expand(b.reshape(x, single), all), call.result().shape)};
}
const Lowering kRepeat({"aten.repeat"}, repeat);

// Triangle(x, diagonal) keeps the upper or the lower triangle of each matrix.
Values triangle_by_mask(Builder& b, const Node& node) {
  const Value x = node.input(0);
  const Value above = b.iota(x.size(-1), 1, 2) - b.iota(x.size(-2), 0, 2);
  const bool upper = node.integer("upper") != 0;
  return {b.where(upper ? b.ge(above, node.input(1)) : b.le(above, node.input(1)), x, 0)};
}

Expansion triangle_by(OpName op) {
  return [op](Builder& b, const Node& node) -> Values {
    const DType dtype = node.output().dtype();
    if (b.target().has_our_kernels() ||
        (dtype != DType::float32 && dtype != DType::float64 && dtype != DType::int64)) {
      return triangle_by_mask(b, node);
    }
    return {b.onnx(op, node.inputs, node.output().type(), node.attributes)};
  };
}
const Define kTriangle("Triangle", {.standard = triangle_by("Trilu"),
                                    .contrib = triangle_by("com.microsoft.Trilu"),
                                    .has_kernel = never});

const Lowering kTriu({"aten.triu", "aten.tril"}, [](Builder& b, const Call& call) {
  return b.fused("Triangle", {call.tensor("self"), call.operand("diagonal", DType::int64)},
                 {call.result()}, {{"upper", call.is("aten.triu")}});
});

}  // namespace

Value put_slice(Builder& b, Value base, Value part, int axis, const Range& range) {
  const Size& size = base.size(axis);
  part = b.expand(b.cast(part, base.dtype()), resized(base.shape(), axis, range.length));
  if (range.length == 0) return base;
  if (range.step == 1 || range.length == 1) {
    const Size end = range.start + range.length;
    return b.concat(
        {b.slice(base, axis, 0, range.start), part, b.slice(base, axis, end, size - end)}, axis);
  }
  // Repeats each element `step` times, which lines it up with its place.
  Shape repeated = part.shape();
  repeated.insert(repeated.begin() + axis + 1, range.step);
  const Size covered = min(range.length * range.step, size - range.start);
  Value spread = b.reshape(b.expand(b.unsqueeze(part, axis + 1), repeated),
                           resized(part.shape(), axis, range.length * range.step));
  spread = b.where(b.eq(b.remainder(b.iota(covered, axis, base.rank()), range.step), 0),
                   b.slice(spread, axis, 0, covered), b.slice(base, axis, range.start, covered));
  return put_slice(b, base, spread, axis, {range.start, covered, 1});
}

Value flip(Builder& b, Value x, const Integers& axes) {
  Integers moving;
  for (const int64_t axis : axes) {
    if (x.rank() > 0 && x.size(static_cast<int>(axis)) != 1)
      moving.push_back(normal_axis(axis, x.rank()));
  }
  if (moving.empty() || x.numel() == 0) return x;
  if (b.target().has_cuda_kernels()) {
    // There a range of integers takes no memory.
    for (const int64_t axis : moving) {
      const Size& size = x.size(static_cast<int>(axis));
      x = gather_slices(b, x, static_cast<int>(axis), {(size - 1) - b.iota(size)});
    }
    return x;
  }
  if (!b.target().has_cpu_kernels()) {
    const Value back = b.integers(Integers(moving.size(), -1));
    const Value beyond = b.integers(Integers(moving.size(), std::numeric_limits<int64_t>::min()));
    return b.onnx("Slice", {x, back, beyond, b.integers(moving), back}, x.type());
  }
  // ONNX Runtime's Slice walks backwards one element at a time, on one thread.
  const Window window = window_of(x);
  const Integers order = memory_order(window.sizes, window.strides);
  const Integers places = inverse_permutation(order);
  for (int64_t& axis : moving) axis = places[axis];
  x = b.transpose(x, order);
  return b.transpose(b.fused("Flip", {x}, {x.type()}, {{"axes", moving}})[0], places);
}

}  // namespace ortbridge
