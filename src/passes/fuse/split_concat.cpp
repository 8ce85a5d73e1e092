// Moves elementwise work inside the concatenation that it reads:
//
//   f(concat(a, b), y)   becomes   concat(f(a, first part of y), f(b, second part of y))
//
// Pointwise writes joined parts in one pass, so a rotary embedding and its gradient store nothing
// in between. The gradients of slices are concatenations with zeros, and their sum needs no adding.
#include <algorithm>

#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

int axis_of(const Node& concat) {
  return normal_axis(concat.integer("axis"), concat.output().rank());
}

// The concatenation that only `node` reads, whole, as this operand.
const Node* joined_operand(const Node& node, Value operand) {
  const Node* concat = operand.made_by("ortbridge.Concat");
  const auto is_node = [&](const Node* user) { return user == &node; };
  const bool fits = concat != nullptr && operand.shape() == node.output().shape() &&
                    std::ranges::all_of(operand.users(), is_node);
  return fits ? concat : nullptr;
}

// A slice of `x`, taken from one of its parts if it is a concatenation and lies in just one.
Value piece(Builder& b, Value x, int axis, const Size& start, const Size& length) {
  const Node* concat = x.made_by("ortbridge.Concat");
  if (concat != nullptr && axis_of(*concat) == axis) {
    Size offset = 0;
    for (Value part : concat->inputs) {
      if (start.at_least(offset) && (offset + part.size(axis)).at_least(start + length)) {
        return b.slice(part, axis, start - offset, length);
      }
      offset = offset + part.size(axis);
    }
  }
  return b.slice(x, axis, start, length);
}

// Where the parts of either begin or end, in order. Empty if symbols hide the order.
Shape boundaries(const Node& first, const Node& second) {
  Shape all{0};
  for (const Node* concat : {&first, &second}) {
    Size end = 0;
    for (Value part : concat->inputs) {
      end = end + part.size(axis_of(*concat));
      const auto next = std::ranges::find_if(all, [&](const Size& x) { return !end.at_least(x); });
      if (next != all.end() && !next->at_least(end)) return {};
      if (*std::prev(next) != end) all.insert(next, end);
    }
  }
  return all;
}

bool is_zero(Value x) { return x.scalar() == 0.0; }

Values add_paddings(Builder& b, Node& sum) {
  constexpr size_t kMostParts = 64;
  const Node* first = joined_operand(sum, sum.input(0));
  const Node* second = joined_operand(sum, sum.input(1));
  if (first == nullptr || second == nullptr || axis_of(*first) != axis_of(*second)) return {};
  const int axis = axis_of(*first);
  const Shape ends = boundaries(*first, *second);
  if (ends.empty() || ends.size() > kMostParts) return {};
  Values parts;
  for (size_t i = 1; i < ends.size(); ++i) {
    const Value x = piece(b, first->output(), axis, ends[i - 1], ends[i] - ends[i - 1]);
    const Value y = piece(b, second->output(), axis, ends[i - 1], ends[i] - ends[i - 1]);
    if (!is_zero(x) && !is_zero(y)) return {};
    parts.push_back(is_zero(x) ? y : x);
  }
  return {b.concat(parts, axis)};
}

// The gradient of a loop that reads one row at a time adds to one row of a running total. As an
// assignment, that can be done in place.
Values add_to_part(Builder& b, Node& sum) {
  constexpr int64_t kFewestRows = 4;
  for (const int side : {0, 1}) {
    const Node* padded = joined_operand(sum, sum.input(side));
    const Value total = sum.input(1 - side);
    if (padded == nullptr || total.made_by("ortbridge.Concat") == nullptr ||
        total.type() != sum.output().type() ||
        std::ranges::count_if(padded->inputs, is_zero) + 1 != padded->inputs.size()) {
      continue;
    }
    const int axis = axis_of(*padded);
    Values parts;
    Size start = 0;
    bool is_row = true;
    for (const Value part : padded->inputs) {
      const Value old = b.slice(total, axis, start, part.size(axis));
      is_row =
          is_row && (is_zero(part) || total.size(axis).at_least(part.size(axis) * kFewestRows));
      parts.push_back(is_zero(part) ? old : b.onnx(sum.op, {old, part}, old.type()));
      start = start + part.size(axis);
    }
    if (is_row) return {b.concat(parts, axis)};
  }
  return {};
}

// Each part's rows must fill a vector, and each part repeats the steps.
bool is_worth_splitting(const Node& concat) {
  constexpr int64_t kShortestRow = 8;
  const Value part = concat.input(0);
  const Size row = product({part.shape().begin() + axis_of(concat), part.shape().end()});
  return concat.inputs.size() == 2 && concat.input(1).type() == part.type() &&
         (!row.is_constant() || row.value() >= kShortestRow);
}

Values split(Builder& b, Node& node) {
  if (!node.is_primitive()) return {};
  const Node* concat = nullptr;
  for (Value input : node.inputs) {
    // A slice of a random tensor would have to be stored.
    if (input.base().made_by("ortbridge.Random") != nullptr) return {};
    if (const Node* found = joined_operand(node, input); found && is_worth_splitting(*found)) {
      concat = found;
    }
  }
  if (concat == nullptr) return {};
  const int axis = axis_of(*concat);
  const Type type{node.output().dtype(), concat->input(0).shape()};
  const Size& length = type.shape[axis];
  Values parts;
  for (const Size& start : {Size(0), length}) {
    Values operands;
    for (Value input : node.inputs) {
      const int own_axis = axis - (node.output().rank() - input.rank());
      const bool is_repeated = own_axis < 0 || input.size(own_axis) == 1;
      operands.push_back(is_repeated ? input : piece(b, input, own_axis, start, length));
    }
    parts.push_back(b.onnx(node.op, operands, type));
  }
  return {b.concat(parts, axis)};
}

}  // namespace

bool passes::split_concat(Graph& graph) {
  const bool added = rewrite_nodes(graph, "pointwise.add", [](Builder& b, Node& sum) {
    const Values joined = add_paddings(b, sum);
    return joined.empty() ? add_to_part(b, sum) : joined;
  });
  return rewrite_nodes(graph, split) || added;
}

}  // namespace ortbridge
