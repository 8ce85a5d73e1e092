// Chooses the memory order in which a Pointwise or Concat node writes. It is the order of its
// operands, such as channels last, unless another spares a reader a copy.
#include <algorithm>
#include <numeric>

#include "ir/window.h"
#include "passes/copy.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/program_draft.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// What it costs to read one operand across its order, to copy one result, and to give a kernel
// another order than its lowering asked for. The last only breaks ties: most kernels do not mind.
constexpr int kStridedCost = 8;
constexpr int kCopyCost = 24;
constexpr int kReaderCost = 1;

bool follows_its_operands(const Node& node) {
  return (node.is(kPointwiseOp) && !is_copy(node)) || node.is("ortbridge.Concat");
}

Integers order_of(Value value) {
  const Window window = window_of(value);
  return memory_order(window.sizes, window.strides);
}

bool is_in_order(const Integers& order) { return std::ranges::is_sorted(order); }

// The axes that step through memory, slowest first. A random tensor is made in any order.
Integers moving_axes(Value operand) {
  if (operand.base().made_by("ortbridge.Random") != nullptr) return {};
  const Window window = window_of(operand);
  Integers axes = memory_order(window.sizes, window.strides);
  std::erase_if(axes, [&](int64_t d) { return window.sizes[d] == 1 || window.strides[d] == 0; });
  return axes;
}

class Choice {
 public:
  Choice(Builder& b, const Node& node, const Values& operands)
      : b_(b), rank_(node.output().rank()) {
    for (Value operand : operands) {
      if (const Integers axes = moving_axes(operand); axes.size() > 1) {
        operand_axes_.push_back(axes);
        consider(order_of(operand));
      }
    }
    for (Value output : node.outputs) {
      for (const Reader& reader : readers_of(output)) readers_.push_back(reader);
      for (const Node* user : output.users()) {
        if (user->is("view.transpose")) consider(user->integers("perm"));
      }
    }
  }

  // Nothing if the node's own order is as good as any.
  std::optional<Integers> best() const {
    if (candidates_.empty()) return std::nullopt;
    Integers own(rank_);
    std::iota(own.begin(), own.end(), 0);
    std::optional<Integers> best;
    int least = cost(own);
    for (const Integers& order : candidates_) {
      if (const int found = cost(order); found < least) {
        least = found;
        best = order;
      }
    }
    return best;
  }

 private:
  void consider(const Integers& order) {
    if (!is_in_order(order) && std::ranges::count(candidates_, order) == 0) {
      candidates_.push_back(order);
    }
  }

  int cost(const Integers& order) const {
    const Integers places = inverse_permutation(order);
    int total = 0;
    for (const Integers& axes : operand_axes_) {
      const auto place = [&](int64_t axis) { return places[axis]; };
      if (!std::ranges::is_sorted(axes, {}, place)) total += kStridedCost;
    }
    for (const Reader& reader : readers_) {
      const ViewChain chain(reader.view);
      const Type laid_out{chain.base().dtype(), permuted(chain.base().shape(), order)};
      const Value seen = chain.apply(b_, b_.transpose(b_.onnx("trial", {}, laid_out), places));
      const bool is_scattered = chain.is_invertible() && !window_of(seen).is_whole();
      if (needs_copy(seen) || (is_scattered && needs_dense(*reader.node, reader.view))) {
        total += kCopyCost;
      } else if (is_scattered && reader.node->is_fused() && !follows_its_operands(*reader.node)) {
        total += kReaderCost;
      }
    }
    return total;
  }

  Builder& b_;
  int rank_;
  std::vector<Integers> operand_axes_;
  std::vector<Reader> readers_;
  std::vector<Integers> candidates_;
};

Values transposed_back(Builder& b, Values outputs, const Integers& order) {
  for (Value& output : outputs) output = b.transpose(output, inverse_permutation(order));
  return outputs;
}

Values reorder_pointwise(Builder& b, const Node& node) {
  ProgramDraft draft = ProgramDraft::of(b, node);
  Values operands;
  for (const ProgramDraft::Term& term : draft.terms) {
    if (term.input) operands.push_back(term.input);
  }
  const std::optional<Integers> order = Choice(b, node, operands).best();
  if (!order) return {};
  draft.transpose(b, *order);
  return transposed_back(b, draft.emit(b), *order);
}

Values reorder_concat(Builder& b, const Node& node) {
  const std::optional<Integers> order = Choice(b, node, node.inputs).best();
  if (!order) return {};
  Values parts;
  for (Value part : node.inputs) parts.push_back(b.transpose(part, *order));
  const int axis = normal_axis(node.integer("axis"), node.output().rank());
  const Value joined = b.concat(parts, static_cast<int>(inverse_permutation(*order)[axis]));
  return transposed_back(b, {joined}, *order);
}

}  // namespace

bool passes::choose_order(Graph& graph) {
  return rewrite_nodes(graph, [](Builder& b, Node& node) -> Values {
    if (!follows_its_operands(node)) return {};
    return node.is(kPointwiseOp) ? reorder_pointwise(b, node) : reorder_concat(b, node);
  });
}

}  // namespace ortbridge
