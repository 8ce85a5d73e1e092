// The fused operators that gather and scatter: the functions that make them, and their definitions.
#include "ops/definition.h"
#include "ops/index/indexing.h"

namespace ortbridge {
namespace {

Shape common_shape(const Values& indices) {
  Shape shape;
  for (const Value index : indices) shape = broadcast(shape, index.shape());
  return shape;
}

// `shape` with the `count` axes from `axis` on replaced.
Shape spliced(Shape shape, int64_t axis, size_t count, const Shape& replacement) {
  unsupported_if(axis + count > shape.size(), "more indices than dimensions");
  const auto at =
      shape.erase(shape.begin() + axis, shape.begin() + axis + static_cast<int64_t>(count));
  shape.insert(at, replacement.begin(), replacement.end());
  return shape;
}

Values operands(Builder& b, Values first, const Values& indices) {
  for (const Value index : indices) {
    unsupported_if(!is_integer(index.dtype()), "an index that is not an integer");
    first.push_back(size_of(index.dtype()) < 4 ? b.cast(index, DType::int64) : index);
  }
  return first;
}

Value scatter(Builder& b, FusedName name, Value x, Value values, const Values& indices,
              const std::string& reduction, Attributes attributes) {
  values = b.cast(values, x.dtype());
  if (reduction != "none") x = b.widen(x);
  attributes["reduction"] = reduction;
  return b.fused(name, operands(b, {x, b.cast(values, x.dtype())}, indices), {x.type()},
                 attributes)[0];
}

// ONNX counts every negative index from the end. One that must be refused is moved out of range.
Value onnx_index(Builder& b, const Node& node, Value index, const Size& size) {
  const bool is_search = index.made_by("ArgMax") != nullptr || index.made_by("ArgMin") != nullptr;
  return node.integer("wrap", 0) != 0 || is_search ? index : b.where(b.lt(index, 0), size, index);
}

// The indexed axes as one, and one index into it.
struct Flattened {
  Value x, index;
};

Flattened flatten_indexed(Builder& b, const Node& node, const Values& indices) {
  const Value x = node.input(0);
  const int axis = static_cast<int>(node.integer("axis"));
  if (indices.size() == 1) return {x, onnx_index(b, node, indices[0], x.size(axis))};
  Value position = b.tensor(0, DType::int64), outside = b.tensor(0, DType::boolean);
  Size total = 1;
  for (int k = 0; k < indices.size(); ++k) {
    const Size& size = x.size(axis + k);
    Value index = b.cast(indices[k], DType::int64);
    if (node.integer("wrap", 0) != 0) index = b.where(b.lt(index, 0), index + size, index);
    outside = outside | b.lt(index, 0) | b.ge(index, size);
    position = position * size + index;
    total = total * size;
  }
  return {b.reshape(x, spliced(x.shape(), axis, indices.size(), {total})),
          b.where(outside, total, position)};
}

Values indices_of(const Node& node, int first) {
  return {node.inputs.begin() + first, node.inputs.end()};
}

Values gather_slices_in_onnx(Builder& b, const Node& node) {
  const auto [x, index] = flatten_indexed(b, node, indices_of(node, 1));
  return {b.onnx("Gather", {x, index}, node.output().type(), {{"axis", node.integer("axis")}})};
}

Values gather_elements_in_onnx(Builder& b, const Node& node) {
  const auto [x, index] = flatten_indexed(b, node, indices_of(node, 1));
  return {
      b.onnx("GatherElements", {x, index}, node.output().type(), {{"axis", node.integer("axis")}})};
}

// ONNX Runtime's ScatterND lets threads race where indices meet. Its ScatterElements does not.
Value onnx_scatter(Builder& b, Value x, int64_t axis, Value index, Value values,
                   const std::string& reduction) {
  const auto apply = [&](Value into, Value from, const std::string& how) {
    return b.onnx("ScatterElements", {into, index, b.expand(from, index.shape())}, into.type(),
                  {{"axis", axis}, {"reduction", how}});
  };
  if (x.dtype() == DType::boolean && reduction != "none") {
    return apply(b.cast(x, DType::int32), b.cast(values, DType::int32), reduction);
  }
  const Value y = apply(x, values, reduction);
  if (!is_float(x.dtype()) || (reduction != "max" && reduction != "min")) return y;
  const auto only_nan = [&](Value v) { return b.where(b.isnan(v), v, 0); };
  const Value nan = apply(only_nan(x), only_nan(values), "add");
  return b.where(b.isnan(nan), nan, y);
}

Values scatter_slices_in_onnx(Builder& b, const Node& node) {
  const int axis = static_cast<int>(node.integer("axis"));
  auto [x, index] = flatten_indexed(b, node, indices_of(node, 2));
  Shape along_axis = spliced(Shape(x.rank(), 1), axis, 1, index.shape());
  Value values = b.expand(node.input(1), spliced(x.shape(), axis, 1, index.shape()));
  if (node.has("skip")) {
    const Value skipped = b.eq(node.input(2), node.integer("skip"));
    values = b.where(b.reshape(skipped, along_axis), 0, values);
    index = b.where(skipped, 0, index);
  }
  const Shape shape = spliced(x.shape(), axis, 1, {index.numel()});
  along_axis = spliced(Shape(x.rank(), 1), axis, 1, {index.numel()});
  const Value y = onnx_scatter(b, x, axis, b.expand(b.reshape(index, along_axis), shape),
                               b.reshape(values, shape), node.text("reduction"));
  return {b.reshape(y, node.output().shape())};
}

Values scatter_elements_in_onnx(Builder& b, const Node& node) {
  const auto [x, index] = flatten_indexed(b, node, indices_of(node, 2));
  return {onnx_scatter(b, x, node.integer("axis"), index, node.input(1), node.text("reduction"))};
}

const Define kGatherSlices("GatherSlices",
                           {.standard = gather_slices_in_onnx, .has_kernel = always});
const Define kGatherElements("GatherElements",
                             {.standard = gather_elements_in_onnx, .has_kernel = always});
const Define kScatterSlices("ScatterSlices",
                            {.standard = scatter_slices_in_onnx, .has_kernel = always});
const Define kScatterElements("ScatterElements",
                              {.standard = scatter_elements_in_onnx, .has_kernel = always});

}  // namespace

Value gather_slices(Builder& b, Value x, int axis, const Values& indices, Negative negative) {
  axis = normal_axis(axis, x.rank());
  const Type type{x.dtype(), spliced(x.shape(), axis, indices.size(), common_shape(indices))};
  unsupported_if(type.shape.size() > kMaxRank, "tensors of so many dimensions");
  return b.fused("GatherSlices", operands(b, {x}, indices), {type},
                 {{"axis", axis}, {"wrap", int64_t{negative == Negative::wraps}}})[0];
}

Value gather_elements(Builder& b, Value x, int axis, Value index) {
  return b.fused("GatherElements", operands(b, {x}, {index}), {{x.dtype(), index.shape()}},
                 {{"axis", normal_axis(axis, x.rank())}})[0];
}

Value scatter_slices(Builder& b, Value x, int axis, const Values& indices, Value values,
                     const std::string& reduction, Negative negative) {
  return scatter(
      b, "ScatterSlices", x, values, indices, reduction,
      {{"axis", normal_axis(axis, x.rank())}, {"wrap", int64_t{negative == Negative::wraps}}});
}

Value scatter_elements(Builder& b, Value x, int axis, Value index, Value values,
                       const std::string& reduction) {
  return scatter(b, "ScatterElements", x, values, {index}, reduction,
                 {{"axis", normal_axis(axis, x.rank())}});
}

Value sum_into_rows(Builder& b, Value values, Value index, const Size& count,
                    std::optional<int64_t> skip) {
  const Value zeros = b.zeros({values.dtype(), spliced(values.shape(), 0, index.rank(), {count})});
  Attributes attributes{{"axis", 0}};
  if (skip) attributes["skip"] = *skip;
  return scatter(b, "ScatterSlices", zeros, values, {index}, "add", attributes);
}

Value true_coordinates(Builder& b, Value mask, const std::optional<Size>& count) {
  unsupported_if(mask.rank() == 0, "a mask with no dimensions");
  const std::string symbol = "true_count_" + std::to_string(b.graph().value_count());
  const Value found = b.onnx("NonZero", {b.cast(mask, DType::boolean)},
                             {DType::int64, {mask.rank(), count.value_or(Size::symbol(symbol))}});
  if (!count) b.graph().bind(symbol, b.onnx("Shape", {found}, {DType::int64, {1}}, {{"start", 1}}));
  return found;
}

}  // namespace ortbridge
