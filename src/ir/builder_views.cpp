// Views and concatenation. A view of a view of the same kind becomes one view.
#include <algorithm>
#include <numeric>

#include "ir/builder.h"

namespace ortbridge {
namespace {

Integers identity(int rank) {
  Integers perm(rank);
  std::iota(perm.begin(), perm.end(), 0);
  return perm;
}

void check_rank(const Shape& shape) {
  unsupported_if(shape.size() > kMaxRank, "tensors of so many dimensions");
}

}  // namespace

int normal_axis(int64_t axis, int rank) {
  const int count = std::max(rank, 1);
  unsupported_if(axis < -count || axis >= count, "a dimension that is out of range");
  return static_cast<int>(axis < 0 ? axis + count : axis);
}

Integers inverse_permutation(const Integers& perm) {
  Integers inverse(perm.size());
  for (size_t d = 0; d < perm.size(); ++d) inverse.at(perm[d]) = static_cast<int64_t>(d);
  return inverse;
}

Shape permuted(const Shape& shape, const Integers& perm) {
  Shape result;
  for (const int64_t axis : perm) result.push_back(shape.at(axis));
  return result;
}

Value Builder::transpose(Value x, const Integers& perm) {
  if (perm.size() != x.rank()) throw std::logic_error("a permutation has the wrong length");
  Integers total;
  const Node* earlier = x.made_by("view.transpose");
  for (const int64_t axis : perm) {
    const int normal = normal_axis(axis, x.rank());
    total.push_back(earlier != nullptr ? earlier->integers("perm")[normal] : normal);
  }
  if (earlier != nullptr) x = earlier->input(0);
  if (total == identity(x.rank())) return x;
  return onnx("view.transpose", {x}, {x.dtype(), permuted(x.shape(), total)}, {{"perm", total}});
}

Value Builder::swap_axes(Value x, int a, int b) {
  if (x.rank() == 0) return x;
  Integers perm = identity(x.rank());
  std::swap(perm[normal_axis(a, x.rank())], perm[normal_axis(b, x.rank())]);
  return transpose(x, perm);
}

Value Builder::move_axis(Value x, int from, int to) {
  if (x.rank() == 0) return x;
  Integers perm = identity(x.rank());
  perm.erase(perm.begin() + normal_axis(from, x.rank()));
  perm.insert(perm.begin() + normal_axis(to, x.rank()), normal_axis(from, x.rank()));
  return transpose(x, perm);
}

Value Builder::reshape(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  check_rank(shape);
  if (is_constant(shape) && is_constant(x.shape()) && product(shape) != x.numel()) {
    throw std::logic_error("cannot reshape " + to_string(x.shape()) + " to " + to_string(shape));
  }
  if (const Node* earlier = x.made_by("view.reshape")) return reshape(earlier->input(0), shape);
  if (const Node* known = x.made_by("Constant"); known != nullptr && is_constant(shape)) {
    return constant({x.dtype(), shape}, known->text("bytes"));
  }
  if (const Node* spread = x.made_by("view.expand"); spread && spread->input(0).numel() == 1) {
    return expand(reshape(spread->input(0), {}), shape);
  }
  return onnx("view.reshape", {x}, {x.dtype(), shape});
}

Value Builder::unsqueeze(Value x, int axis) {
  Shape shape = x.shape();
  shape.insert(shape.begin() + normal_axis(axis, x.rank() + 1), 1);
  return reshape(x, shape);
}

Value Builder::squeeze(Value x, int axis) {
  if (x.rank() == 0) return x;
  Shape shape = x.shape();
  shape.erase(shape.begin() + normal_axis(axis, x.rank()));
  return reshape(x, shape);
}

Value Builder::expand(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  check_rank(shape);
  const Shape joint = broadcast(x.shape(), shape);
  if (joint.size() != shape.size() ||
      (is_constant(joint) && is_constant(shape) && joint != shape)) {
    throw std::logic_error("cannot expand " + to_string(x.shape()) + " to " + to_string(shape));
  }
  if (const Node* earlier = x.made_by("view.expand")) return expand(earlier->input(0), shape);
  bool repeats = false;
  for (int d = 1; d <= shape.size(); ++d) {
    repeats = repeats || (shape[shape.size() - d] != 1 && (d > x.rank() || x.size(-d) == 1));
  }
  return repeats ? onnx("view.expand", {x}, {x.dtype(), shape}) : reshape(x, shape);
}

Value Builder::slice(Value x, int axis, const Size& start, const Size& length, int64_t step) {
  axis = normal_axis(axis, x.rank());
  if (length == x.size(axis) && start == 0 && (step == 1 || length == 1)) return x;
  Shape shape = x.shape();
  shape[axis] = length;
  const Node* earlier = x.made_by("view.slice");
  if (earlier != nullptr && earlier->integer("axis") == axis) {
    const int64_t earlier_step = earlier->integer("step");
    return slice(earlier->input(0), axis, earlier->sizes("start")[0] + start * earlier_step, length,
                 step * earlier_step);
  }
  if (const Node* spread = x.made_by("view.expand"); spread && spread->input(0).numel() == 1) {
    return expand(spread->input(0), shape);
  }
  return onnx("view.slice", {x}, {x.dtype(), shape},
              {{"axis", axis}, {"start", Shape{start}}, {"step", length == 1 ? 1 : step}});
}

Value Builder::select(Value x, int axis, const Size& index) {
  return squeeze(slice(x, axis, index, 1), axis);
}

Value Builder::strided(Value x, const Size& offset, const Shape& shape, const Shape& strides) {
  check_rank(shape);
  if (offset == 0 && strides == dense_strides(shape) && product(shape) == x.numel()) {
    return reshape(x, shape);
  }
  return onnx("view.strided", {x}, {x.dtype(), shape},
              {{"offset", Shape{offset}}, {"strides", strides}});
}

Value Builder::concat(const Values& parts, int axis) {
  Type type = parts.at(0).type();
  axis = normal_axis(axis, parts[0].rank());
  type.shape[axis] = 0;
  for (Value part : parts) {
    type.dtype = promote(type.dtype, part.dtype());
    type.shape[axis] = type.shape[axis] + part.size(axis);
  }
  Values kept;
  for (Value part : parts) {
    if (part.size(axis) != 0) kept.push_back(cast(part, type.dtype));
  }
  if (kept.size() <= 1) return kept.empty() ? zeros(type) : kept[0];
  return fused("Concat", kept, {type}, {{"axis", axis}})[0];
}

Value Builder::pad(Value x, int axis, const Size& before, const Size& after, const Operand& fill) {
  const auto filler = [&](const Size& count) {
    Shape shape = x.shape();
    shape[normal_axis(axis, x.rank())] = count;
    return full(shape, fill, x.dtype());
  };
  return concat({filler(before), x, filler(after)}, axis);
}

Values Builder::rebuild(const Node& node, const Values& inputs) {
  if (node.is("view.transpose")) return {transpose(inputs[0], node.integers("perm"))};
  if (node.is("view.reshape")) return {reshape(inputs[0], node.output().shape())};
  if (node.is("view.expand")) return {expand(inputs[0], node.output().shape())};
  if (node.is("view.slice")) {
    const int axis = static_cast<int>(node.integer("axis"));
    return {slice(inputs[0], axis, node.sizes("start")[0], node.output().size(axis),
                  node.integer("step"))};
  }
  if (node.is("view.strided")) {
    const Type type{inputs[0].dtype(), node.output().shape()};
    return {onnx("view.strided", inputs, type, node.attributes)};
  }
  Node& copy = graph_.add(node.op, inputs, node.output_types(), node.attributes);
  if (node.effect) graph_.mark_effect(copy);
  copy.in_place = node.in_place;
  copy.regions = node.regions;
  return copy.outputs;
}

}  // namespace ortbridge
