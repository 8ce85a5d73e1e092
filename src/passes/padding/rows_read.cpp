#include "passes/padding/rows_read.h"

#include <algorithm>
#include <ranges>

namespace ortbridge::padding {
namespace {

bool is_norm(const Node& node) {
  return node.is("ortbridge.LayerNorm") || node.is("ortbridge.RMSNorm");
}

template <class T>
void add_once(std::vector<T>& all, const T& one) {
  if (std::ranges::find(all, one) == all.end()) all.push_back(one);
}

}  // namespace

RowsRead::RowsRead(const Graph& graph, const std::vector<Node*>& nodes, Size batch, Size length)
    : batch(std::move(batch)),
      length(std::move(length)),
      by_token_(graph.value_count()),
      by_head_(graph.value_count()),
      is_early_(graph.value_count(), true) {
  for (const Node* node : nodes) {
    const auto is_early = [&](Value x) { return !x || is_early_[x.id()]; };
    const bool early = !node->is("ortbridge.Gemm") && !is_norm(*node) &&
                       std::ranges::all_of(node->inputs, is_early);
    for (Value x : node->outputs) is_early_[x.id()] = early;
  }
  std::vector<bool> is_listed(graph.node_count());
  for (const Node* node : nodes) is_listed[node->id] = true;
  for (const Node* node : nodes | std::views::reverse) {
    for (Value x : node->outputs) {
      Rows &by_token = by_token_[x.id()], &by_head = by_head_[x.id()];
      for (const Node* user : x.users()) {
        const bool is_plain = is_listed[user->id] && !user->effect && user->after.empty();
        if (!is_plain) by_token = by_head = Rows::all;
        for (size_t i = 0; is_plain && i < user->inputs.size(); ++i) {
          if (user->inputs[i] != x) continue;
          by_token = std::max(by_token, token_axes(x) > 0 ? read_by_token(*user, i) : Rows::all);
          by_head = std::max(by_head, has_heads(x) ? read_by_head(*user, i) : Rows::all);
        }
      }
    }
  }
}

int RowsRead::token_axes(Value x) const {
  if (x.rank() >= 3 && x.size(0) == batch && x.size(1) == length) return 2;
  return x.rank() >= 2 && x.size(0) == batch * length ? 1 : 0;
}

bool RowsRead::has_heads(Value x) const {
  return x.rank() == 4 && x.size(0) == batch && x.size(2) == length;
}

bool RowsRead::works_by_row(const Node& node) const {
  if (node.outputs.empty() || node.effect || !node.after.empty()) return false;
  const int axes = token_axes(node.output());
  if (axes == 0) return false;
  if (node.is_primitive()) return true;
  if (node.is("view.reshape")) return token_axes(node.input(0)) > 0;
  if (node.is("view.slice")) return node.integer("axis") >= axes;
  if (is_norm(node)) return !node.input(3) && !node.input(4);
  return node.is("ortbridge.Gemm") && node.output().rank() == 2 && node.input(0).rank() == 2;
}

Rows RowsRead::of_results(const Node& node) const {
  Rows most = Rows::none;
  for (Value x : node.outputs) most = std::max(most, of(x));
  return most;
}

Rows RowsRead::read_by_token(const Node& node, size_t operand) {
  const Value x = node.input(operand);
  if (node.is("view.transpose") && node.integers("perm") == Integers{0, 2, 1, 3}) {
    return token_axes(x) == 2 ? by_head_[node.output().id()] : Rows::all;
  }
  if (node.is("view.slice") && token_axes(x) == 2 && node.integer("axis") == 1) {
    const Size& place = node.sizes("start")[0];
    if (node.output().size(1) != 1 || (place != 0 && place != length - 1)) return Rows::all;
    add_once(places, place);
    return Rows::picked;
  }
  if (!works_by_row(node)) return Rows::all;
  if (!node.is_primitive()) return operand == 0 ? of_results(node) : Rows::all;
  if (x.shape() != node.output().shape()) return Rows::all;
  if (node.is("pointwise.mul") && of_results(node) == Rows::all) {
    Value weight = node.input(1 - operand);
    if (const Node* cast = weight.made_by("pointwise.cast")) weight = cast->input(0);
    if (const Node* repeated = weight.made_by("view.expand")) weight = repeated->input(0);
    if (weight.shape() == Shape{batch, length, 1} && x.rank() == 3 && is_early_[weight.id()]) {
      add_once(pooling_weights, weight);
      return Rows::picked;
    }
  }
  return of_results(node);
}

Rows RowsRead::read_by_head(const Node& node, size_t operand) {
  if (node.is("ortbridge.Attention")) {
    const Value mask = node.input(3);
    const bool has_statistics = node.outputs.size() > 1 && !node.output(1).users().empty();
    if (operand == 0) return has_statistics ? Rows::all : of(node.output());
    if (operand > 2 || !mask || mask.dtype() != DType::boolean || mask.rank() != 4 ||
        !is_early_[mask.id()]) {
      return Rows::all;
    }
    add_once(masks, mask);
    return Rows::seen;
  }
  // As in a rotary embedding. None of these makes a NaN of the zeros.
  const bool moves_in_row =
      (node.is("view.slice") || node.is("ortbridge.Concat")) && node.integer("axis") == 3;
  const bool is_linear = node.is("pointwise.add") || node.is("pointwise.sub") ||
                         node.is("pointwise.mul") || node.is("pointwise.neg") ||
                         node.is("pointwise.cast");
  return (moves_in_row || is_linear) && has_heads(node.output()) ? by_head_[node.output().id()]
                                                                 : Rows::all;
}

}  // namespace ortbridge::padding
