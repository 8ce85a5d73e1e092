// Layers work only on the rows that are read. In a classifier those are the tokens that are no
// padding, and after the last attention just one of each text. Attention gets zeros for the others.
#include <algorithm>
#include <map>

#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"
#include "passes/padding/rows_read.h"
#include "passes/passes.h"

namespace ortbridge {
namespace {

using padding::Rows;

class Compactor {
 public:
  Compactor(Graph& graph, const padding::RowsRead& read) : b_(graph), read_(read) {}

  // Whether the node is computed for some rows only. Its results then have to be read alike.
  bool takes(const Node& node) const {
    if (!read_.works_by_row(node)) return false;
    const Rows rows = read_.of(node.output());
    const auto is_read = [&](Value x) { return read_.of(x) != Rows::none; };
    if (rows == Rows::all || rows == Rows::none || std::ranges::count_if(node.outputs, is_read) > 1)
      return false;
    // What comes before the first layer is as cheap to compute as to gather. Nothing else may see
    // the zeros, which it could turn into NaN.
    return node.is("ortbridge.Gemm") || std::ranges::any_of(node.inputs, [&](Value x) {
             return x && (compact_.contains(x.id()) || x.base().made_by("ortbridge.Attention"));
           });
  }

  void add(const Node& node) {
    b_.graph().set_position(node.position);
    const Value result = node.output();
    const Rows rows = read_.of(result);
    Values inputs = node.inputs;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const bool is_addend = i == 2 && node.is("ortbridge.Gemm") && inputs[i];
      if (node.is_primitive() || is_addend) {
        inputs[i] = broadcast_operand(inputs[i], result, rows);
      } else if (i == 0) {
        inputs[i] = compact(inputs[i], rows);
      }
    }
    std::vector<Type> types = node.output_types();
    for (size_t i = 0; i < types.size(); ++i)
      types[i].shape = with_rows(node.output(i), count(rows));
    Value made;
    if (node.is("view.reshape")) {
      made = b_.reshape(inputs[0], types[0].shape);
    } else if (node.is("view.slice")) {
      const int axis = static_cast<int>(node.integer("axis")) - read_.token_axes(result) + 1;
      made = b_.slice(inputs[0], axis, node.sizes("start")[0], types[0].shape[axis],
                      node.integer("step"));
    } else {
      made = b_.graph().add(node.op, inputs, types, node.attributes).output();
    }
    compact_.emplace(result.id(), made);
  }

  // All rows of a result of `add`.
  Value padded(Value x) {
    b_.graph().set_position(x.producer()->position);
    const Value zeros = b_.zeros({x.dtype(), with_rows(x, read_.batch * read_.length)});
    return b_.reshape(scatter_slices(b_, zeros, 0, {index(read_.of(x))}, compact_.at(x.id())),
                      x.shape());
  }

 private:
  Shape with_rows(Value x, const Size& rows) const {
    Shape shape{rows};
    shape.insert(shape.end(), x.shape().begin() + read_.token_axes(x), x.shape().end());
    return shape;
  }

  Value compact(Value x, Rows rows) {
    const auto known = compact_.find(x.id());
    if (known != compact_.end() && read_.of(x) == rows) return known->second;
    Value& gathered = gathered_[{x.id(), rows}];
    if (gathered) return gathered;
    const Value whole = known == compact_.end() ? x : padded(x);
    const Value table = b_.reshape(whole, with_rows(x, read_.batch * read_.length));
    return gathered = gather_slices(b_, table, 0, {index(rows)});
  }

  Value broadcast_operand(Value x, Value result, Rows rows) {
    const int first = std::max(0, x.rank() - result.rank() + read_.token_axes(result));
    const auto inner = x.shape().begin() + first;
    if (std::all_of(x.shape().begin(), inner, [](const Size& size) { return size == 1; })) {
      return b_.reshape(x, Shape(inner, x.shape().end()));
    }
    return compact(x.shape() == result.shape() ? x : b_.expand(x, result.shape()), rows);
  }

  Size count(Rows rows) { return index(rows).size(0); }

  // The rows, among batch * length.
  Value index(Rows rows) {
    Value& known = indices_[rows];
    if (known) return known;
    const Shape tokens{read_.batch, read_.length};
    Value wanted = b_.full(tokens, 0, DType::boolean);
    for (const Size& place : read_.places) wanted = wanted | b_.eq(b_.iota(read_.length), place);
    for (Value weight : read_.pooling_weights) wanted = wanted | b_.ne(b_.squeeze(weight, 2), 0);
    if (rows == Rows::seen) {
      for (Value mask : read_.masks) wanted = wanted | any(b_, mask, {1, 2});
    }
    return known = b_.squeeze(true_coordinates(b_, b_.flatten(b_.expand(wanted, tokens))), 0);
  }

  Builder b_;
  const padding::RowsRead& read_;
  std::map<int, Value> compact_;
  std::map<std::pair<int, Rows>, Value> gathered_;
  std::map<Rows, Value> indices_;
};

bool is_masked_attention(const Node* node) {
  return node->is("ortbridge.Attention") && node->input(3) &&
         node->input(3).dtype() == DType::boolean &&
         node->input(0).size(2) == node->input(1).size(2) && node->input(0).size(2).at_least(2);
}

}  // namespace

bool passes::skip_padding(Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  const auto attention = std::ranges::find_if(nodes, is_masked_attention);
  if (attention == nodes.end()) return false;
  const Value query = (*attention)->input(0);
  const padding::RowsRead read(graph, nodes, query.size(0), query.size(2));
  const auto is_read_in_part = [&](const Node* node) {
    return node->is("ortbridge.Attention") && read.of(node->output()) != Rows::all;
  };
  // Or it would save two products of one layer, and slow a batch with no padding.
  if (std::ranges::none_of(nodes, is_read_in_part)) return false;
  Compactor compactor(graph, read);
  Values taken;
  for (const Node* node : nodes) {
    if (!compactor.takes(*node)) continue;
    compactor.add(*node);
    taken.push_back(node->output());
  }
  // From the last, so that most have lost their readers by then.
  std::ranges::reverse(taken);
  for (Value x : taken) {
    if (!x.users().empty()) graph.replace(x, compactor.padded(x));
  }
  return !taken.empty();
}

}  // namespace ortbridge
