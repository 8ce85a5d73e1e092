// Merges programs that read one another or the same tensor, so that it crosses the memory bus once.
// A norm is not an operator here: it comes out of this as one kernel, with the dropout, the
// residual sum and the casts around it.
#include <algorithm>
#include <unordered_set>

#include "ops/cuda/definitions.h"
#include "passes/cuda/common_space.h"
#include "passes/passes.h"
#include "passes/view_chain.h"
#include "schema/cuda_nodes.h"

namespace ortbridge {
namespace {

using Result = ProgramDraft::Result;

// Merging moves a node, and so keeps tensors alive for longer. This bounds for how many nodes.
constexpr int kReach = 32;
// Well inside a thread's registers and a kernel's parameters.
constexpr size_t kMostTerms = 250, kMostInputs = 32, kMostResults = 12;

// A merge rules out others, so those that save the most come first.
enum class Phase {
  // A reduction takes in what is computed only for it.
  operands,
  // All, but that sums of columns stay bare for the next phase.
  rows,
  columns_into_rows,
  rest
};

class Merger {
 public:
  Merger(Graph& graph, Phase phase)
      : graph_(graph), b_(graph), phase_(phase), order_(graph.nodes()) {
    std::erase_if(order_, [](const Node* node) {
      return node->is_view() || node->is("Constant") || is_positions(node->output());
    });
  }

  bool run() {
    bool changed = false;
    for (int late = 0; late < order_.size(); ++late) {
      for (int early = late - 1, reach = kReach; early >= 0 && reach > 0; --early) {
        if (!is_program(order_[late])) break;
        if (order_[early] == nullptr) continue;
        --reach;
        const int first_new = graph_.node_count();
        const std::optional<int> place =
            is_program(order_[early]) ? merge(early, late) : std::nullopt;
        graph_.remove_unused_since(first_new);
        if (!place) continue;
        changed = true;
        early = late = *place;
        reach = kReach;
      }
    }
    return changed;
  }

 private:
  static bool is_program(const Node* node) {
    return node != nullptr && !node->removed && node->is(kPointwiseOp) &&
           std::ranges::none_of(node->outputs, has_many_readers);
  }

  static bool reads(const Node& reader, const Node& source) {
    return std::ranges::any_of(reader.inputs,
                               [&](Value input) { return input.base().producer() == &source; });
  }

  static Size elements_of(const Node& node) {
    Shape shape;
    for (Value input : node.inputs) shape = broadcast(shape, input.shape());
    return product(shape);
  }

  // The partial sums of one kernel count as one tensor.
  static bool share_a_tensor(const Node& first, const Node& second) {
    const Size least = elements_of(first);
    return std::ranges::any_of(first.inputs, [&](Value input) {
      const Value base = input.base();
      const Node* source = base.producer();
      if (is_positions(base) || !base.numel().at_least(least)) return false;
      if (source != nullptr && source->is(kPointwiseOp) && reads(second, *source)) return true;
      return std::ranges::count(second.inputs, base, &Value::base) != 0;
    });
  }

  static bool is_only_for(const Node& first, const Node& second) {
    return std::ranges::any_of(first.outputs, [&](Value output) {
      const std::vector<Reader> readers = readers_of(output);
      return readers.size() == 1 && readers[0].node == &second;
    });
  }

  // The nodes between the two that must run after the first. Nothing if the second needs one of
  // them, or if an input is overwritten in between.
  std::optional<std::unordered_set<const Node*>> followers(int early, int late) const {
    std::unordered_set<const Node*> found;
    bool after_effect = false;
    for (int place = early + 1; place <= late; ++place) {
      const Node* node = order_[place];
      if (node == nullptr) continue;
      const auto is_found = [&](Value input) { return found.contains(input.base().producer()); };
      const bool follows = std::ranges::any_of(node->inputs, is_found);
      if (node->in_place || (place == late && follows)) return std::nullopt;
      if (follows || reads(*node, *order_[early]) || (after_effect && node->effect)) {
        found.insert(node);
        after_effect |= node->effect;
      }
    }
    return found;
  }

  bool bring_together(ProgramDraft& one, ProgramDraft& two, bool feeds, bool is_private) {
    if (product(one.shape) == 0 || product(two.shape) == 0) return false;
    if (phase_ == Phase::columns_into_rows) {
      return fit_columns_into_rows(b_, two, one) || fit_columns_into_rows(b_, one, two);
    }
    const bool same_size = product(one.shape) == product(two.shape);
    if (phase_ == Phase::operands &&
        !(is_private && same_size && one.axes.empty() && !two.axes.empty())) {
      return false;
    }
    if (!same_size && (!feeds || (phase_ == Phase::rows && reduces_columns(one)))) return false;
    // One that reduces nothing follows the other.
    if (one.axes.empty() && !two.axes.empty()) return fit_into(b_, one, two);
    return fit_into(b_, two, one) ||
           (one.axes.empty() == two.axes.empty() && fit_into(b_, one, two));
  }

  // Appends the terms that `index` needs. -1 if one reads a result of `first` out of place.
  int append(ProgramDraft& merged, const Node& first, const ProgramDraft& second, int index,
             std::vector<int>& known) {
    if (known[index] >= 0) return known[index];
    ProgramDraft::Term term = second.terms[index];
    if (const Value base = term.input ? term.input.base() : Value();
        base && base.producer() == &first) {
      const Result& result = merged.results[base.index()];
      if (result.terms.size() > 1 || result.kind == Result::partial) return -1;
      const Shape shape = result.kind == Result::total ? merged.total_shape() : merged.shape;
      const Value in_place = b_.expand(b_.reshape(base, shape), merged.shape);
      return same_elements(term.input, in_place) ? result.terms[0] : -1;
    }
    for (int& operand : term.operands) {
      operand = append(merged, first, second, operand, known);
      if (operand < 0) return -1;
    }
    return known[index] = merged.add(term);
  }

  // What stands for `old`. The rows of a new partial sum are still to be added.
  Value finished(Value output, Value old, const Result& result) {
    if (result.kind == Result::partial && output.type() != old.type()) {
      ProgramDraft sum{.shape = output.shape(), .axes = {0}};
      sum.results = {{.terms = {sum.add({"sum", output.dtype(), {sum.read(b_, output)}})},
                      .kind = Result::total}};
      output = sum.emit(b_)[0];
      sums_.push_back(output.producer());
    }
    return b_.reshape(output, old.shape());
  }

  // Gives the place of the merged node.
  std::optional<int> merge(int early, int late) {
    Node &first = *order_[early], &second = *order_[late];
    const bool feeds = reads(second, first);
    if (!feeds && !share_a_tensor(first, second)) return std::nullopt;
    const auto moved = followers(early, late);
    if (!moved) return std::nullopt;
    ProgramDraft merged = ProgramDraft::of(b_, first), added = ProgramDraft::of(b_, second);
    if (!bring_together(merged, added, feeds, is_only_for(first, second))) return std::nullopt;

    std::vector<int> known(added.terms.size(), -1);
    std::vector<Result> results = added.results;
    for (Result& result : results) {
      for (int& term : result.terms) {
        term = append(merged, first, added, term, known);
        if (term < 0) return std::nullopt;
      }
    }
    Values replaced = second.outputs;
    for (Value output : first.outputs) {
      const auto is_other = [&](const Reader& reader) { return reader.node != &second; };
      if (std::ranges::none_of(readers_of(output), is_other)) continue;
      results.push_back(merged.results[output.index()]);
      replaced.push_back(output);
    }
    merged.results = results;
    if (merged.terms.size() > kMostTerms || merged.input_count() > kMostInputs ||
        results.size() > kMostResults || !fills_a_gpu(merged)) {
      return std::nullopt;
    }
    graph_.set_position(second.position);
    const Values outputs = merged.emit(b_);
    sums_.clear();
    for (size_t i = 0; i < outputs.size(); ++i) {
      graph_.replace(replaced[i], finished(outputs[i], replaced[i], results[i]));
    }
    return reorder(early, late, *moved, outputs[0].producer());
  }

  // Keeps each node after those that it needs.
  int reorder(int early, int late, const std::unordered_set<const Node*>& followers, Node* merged) {
    order_[early] = order_[late] = nullptr;
    const auto stays = [&](const Node* node) { return !followers.contains(node); };
    const auto place =
        std::stable_partition(order_.begin() + early, order_.begin() + late + 1, stays) - 1;
    *place = merged;
    const auto index = static_cast<int>(place - order_.begin());
    order_.insert(place + 1, sums_.begin(), sums_.end());
    return index;
  }

  Graph& graph_;
  Builder b_;
  Phase phase_;
  // Null where a node was merged away.
  std::vector<Node*> order_;
  // The nodes that the last merge made, to finish its partial sums.
  std::vector<Node*> sums_;
};

}  // namespace

bool passes::merge_kernels(Graph& graph) {
  bool changed = false;
  for (const Phase phase : {Phase::operands, Phase::rows, Phase::columns_into_rows, Phase::rest}) {
    changed |= Merger(graph, phase).run();
  }
  return changed;
}

}  // namespace ortbridge
