// Merges Pointwise nodes that stand near each other and read the same tensor, or one another, so
// that it crosses the memory bus once. The two gradients of a gated activation are such a pair.
#include <algorithm>
#include <unordered_map>

#include "passes/passes.h"
#include "passes/program_draft.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// Merging moves a node, and so keeps tensors alive for longer. This bounds for how many nodes.
constexpr int kReach = 12;

class Merger {
 public:
  explicit Merger(Graph& graph) : graph_(graph), b_(graph) {}

  bool run() {
    std::vector<Node*> nodes = graph_.nodes();
    std::erase_if(nodes, [](const Node* node) { return node->is_view() || node->is("Constant"); });
    for (size_t i = 0; i < nodes.size(); ++i) places_[nodes[i]] = static_cast<int>(i);
    bool changed = false;
    for (int late = 0; late < nodes.size(); ++late) {
      for (int early = late - 1; early >= std::max(0, late - kReach); --early) {
        if (!nodes[late]->is(kPointwiseOp) || nodes[late]->removed || nodes[early]->in_place) break;
        if (!nodes[early]->is(kPointwiseOp) || nodes[early]->removed) continue;
        const int first_new = graph_.node_count();
        if (Node* merged = merge(*nodes[early], *nodes[late])) {
          nodes[places_.at(merged)] = merged;
          changed = true;
        }
        graph_.remove_unused_since(first_new);
      }
    }
    return changed;
  }

 private:
  // Whether the node stands before `place`. Constants stand first.
  bool precedes(const Node* node, int place) const {
    if (node != nullptr && node->is("return")) return false;
    const auto found = places_.find(node);
    return found == places_.end() || found->second < place;
  }

  // Where the merged node can stand with all its inputs before it and all its readers after.
  std::optional<int> meeting_place(const Node& first, const Node& second) const {
    const auto is_ready = [&](Value input) {
      const ViewChain chain(input);
      const Node* source = chain.base().producer();
      return !chain.waits() && (source == &first || precedes(source, places_.at(&first)));
    };
    if (std::ranges::all_of(second.inputs, is_ready)) return places_.at(&first);
    for (Value output : first.outputs) {
      for (const Reader& reader : readers_of(output)) {
        if (precedes(reader.node, places_.at(&second))) return std::nullopt;
      }
    }
    return places_.at(&second);
  }

  static bool share_a_tensor(const Node& first, const Node& second) {
    const Size least = first.output().numel();
    return std::ranges::any_of(second.inputs, [&](Value input) {
      const Value base = input.base();
      const auto is_same = [&](Value other) { return other.base() == base; };
      return base.producer() == &first ||
             (base.numel().at_least(least) && std::ranges::any_of(first.inputs, is_same));
    });
  }

  // Appends the terms that `index` needs. -1 if one reads a result of `first` out of place.
  int append(ProgramDraft& merged, const Node& first, const ProgramDraft& second, int index,
             std::vector<int>& known) {
    if (known[index] >= 0) return known[index];
    ProgramDraft::Term term = second.terms[index];
    if (const Value base = term.input ? term.input.base() : Value();
        base && base.producer() == &first) {
      const ProgramDraft::Result& result = merged.results[base.index()];
      const bool in_place =
          result.terms.size() == 1 && same_elements(term.input, b_.reshape(base, merged.shape));
      return in_place ? result.terms[0] : -1;
    }
    for (int& operand : term.operands) {
      operand = append(merged, first, second, operand, known);
      if (operand < 0) return -1;
    }
    return known[index] = merged.add(term);
  }

  Node* merge(Node& first, Node& second) {
    if (!share_a_tensor(first, second) || std::ranges::any_of(first.outputs, has_many_readers))
      return nullptr;
    const std::optional<int> place = meeting_place(first, second);
    if (!place) return nullptr;
    ProgramDraft merged = ProgramDraft::of(b_, first);
    ProgramDraft added = ProgramDraft::of(b_, second);
    if (!added.reshape(b_, merged.shape) && !merged.reshape(b_, added.shape)) return nullptr;
    std::vector<int> known(added.terms.size(), -1);
    std::vector<ProgramDraft::Result> results = added.results;
    for (ProgramDraft::Result& result : results) {
      for (int& term : result.terms) {
        term = append(merged, first, added, term, known);
        if (term < 0) return nullptr;
      }
    }
    Values replaced = second.outputs;
    for (Value output : first.outputs) {
      const auto is_other = [&](const Reader& reader) { return reader.node != &second; };
      if (std::ranges::none_of(readers_of(output), is_other)) continue;
      results.push_back(merged.results[output.index()]);
      replaced.push_back(output);
    }
    if (merged.terms.size() > ProgramDraft::kMostTerms ||
        merged.input_count() > ProgramDraft::kMostInputs ||
        results.size() > ProgramDraft::kMostResults) {
      return nullptr;
    }
    merged.results = results;
    graph_.set_position((*place == places_.at(&first) ? first : second).position);
    const Values outputs = merged.emit(b_);
    for (size_t i = 0; i < outputs.size(); ++i) {
      graph_.replace(replaced[i], b_.reshape(outputs[i], replaced[i].shape()));
    }
    places_[outputs[0].producer()] = *place;
    return outputs[0].producer();
  }

  Graph& graph_;
  Builder b_;
  std::unordered_map<const Node*, int> places_;
};

// Before the passes that move whole Pointwise nodes into other kernels.

}  // namespace

bool passes::merge_pointwise(Graph& graph) { return Merger(graph).run(); }

}  // namespace ortbridge
