// Which tokens' rows of each value anything reads, in a graph whose attention has a mask.
#pragma once

#include "ir/graph.h"

namespace ortbridge::padding {

// Each includes those before it.
enum class Rows {
  none,
  // The places that the model takes out of each text, and those that it pools with a weight.
  picked,
  // The keys that a mask lets some query see.
  seen,
  all
};

class RowsRead {
 public:
  // `nodes` are those of the graph, in order. Tokens lie as [batch, length].
  RowsRead(const Graph& graph, const std::vector<Node*>& nodes, Size batch, Size length);

  Rows of(Value x) const { return x.id() < std::ssize(by_token_) ? by_token_[x.id()] : Rows::all; }
  // How many first axes of x count the tokens: 2, 1, or 0 if it has no row for each.
  int token_axes(Value x) const;
  // Whether each row of its results comes from the same row of its operands alone.
  bool works_by_row(const Node& node) const;

  const Size batch, length;
  Shape places;
  // [batch, length, 1]
  Values pooling_weights;
  Values masks;

 private:
  Rows read_by_token(const Node& node, size_t operand);
  // The same for an operand [batch, heads, length, width].
  Rows read_by_head(const Node& node, size_t operand);
  Rows of_results(const Node& node) const;
  bool has_heads(Value x) const;

  std::vector<Rows> by_token_, by_head_;
  // Whether no layer leads to the value, so that it can choose the rows of all.
  std::vector<bool> is_early_;
};

}  // namespace ortbridge::padding
