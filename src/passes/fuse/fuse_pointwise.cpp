// Groups primitives into Pointwise nodes.
//
// From the last node to the first, each primitive that is left becomes the root of a group, which
// takes in its producers one by one. Views in between move to the group's inputs. A group runs
// where its root did, and whatever reads it comes later, so no cycle can form.
#include <algorithm>
#include <unordered_set>

#include "ir/window.h"
#include "ops/cuda/definitions.h"
#include "passes/passes.h"
#include "passes/program_draft.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// Where each node stands in an order that follows all dependencies.
class Order {
 public:
  explicit Order(const std::vector<Node*>& nodes) {
    for (size_t i = 0; i < nodes.size(); ++i) {
      set(*nodes[i], static_cast<int>(i));
      if (!nodes[i]->in_place) continue;
      writes_.emplace_back(nodes[i]->input(0).base(), static_cast<int>(i));
    }
  }

  void set(const Node& node, int place) {
    if (node.id >= places_.size()) places_.resize(node.id + 1);
    places_[node.id] = place;
  }
  // A view that was made since stands first.
  int of(const Node& node) const {
    if (node.is("return")) return kEnd;
    return node.id < places_.size() ? places_[node.id] : 0;
  }

  // Whether one of the node's inputs is overwritten before `place`.
  bool expires(const Node& node, int place) const {
    return std::ranges::any_of(writes_, [&](const auto& write) {
      return write.second < place &&
             std::ranges::any_of(
                 node.inputs, [&](Value input) { return input.base() == write.first; });
    });
  }

 private:
  static constexpr int kEnd = std::numeric_limits<int>::max();
  std::vector<int> places_;
  std::vector<std::pair<Value, int>> writes_;
};

bool is_small(const Shape& shape) {
  // Up to this many elements, a node's fixed cost exceeds that of any arithmetic.
  constexpr int64_t kSmall = 2048;
  return is_constant(shape) && product(shape).value() <= kSmall;
}

bool is_widening(const Node& node) {
  return node.is("pointwise.cast") &&
         size_of(node.input(0).dtype()) < size_of(node.output().dtype());
}

// Computing it again reads no more memory than reading its result would.
bool is_cheap(const Node& node) {
  const auto is_free = [&](Value input) {
    const Node* source = input.base().producer();
    return input.scalar() || (source != nullptr && source->is("ortbridge.Random"));
  };
  const auto is_stored = [&](Value input) {
    const Node* source = input.base().producer();
    return source == nullptr || !source->is_primitive();
  };
  return primitive_of(node) <= Primitive::mul && !node.is("pointwise.cast") &&
         std::ranges::count_if(node.inputs, is_free) + 1 >= node.inputs.size() &&
         std::ranges::all_of(node.inputs, is_stored);
}

// The fewest bytes that each element of the result takes to read, if it is computed again.
size_t bytes_to_compute(const Node& node, int depth = 0) {
  constexpr int kDeepest = 4;
  size_t bytes = 0;
  for (Value input : node.inputs) {
    const Value base = input.base();
    if (input.scalar() || is_positions(base) || !base.numel().at_least(node.output().numel()))
      continue;
    const Node* source = base.producer();
    const bool goes_on = source != nullptr && source->is_primitive() && depth < kDeepest;
    bytes += std::min(size_of(input.dtype()), goes_on ? bytes_to_compute(*source, depth + 1) : 8);
  }
  return bytes;
}

// On a GPU arithmetic is all but free beside memory, and a reduction takes in its operand later.
bool is_better_computed_again(const Node& node, const std::vector<Reader>& others) {
  const auto fuses = [](const Reader& reader) {
    return reader.node->is_primitive() || reader.node->is(kTotalOp);
  };
  return std::ranges::all_of(others, fuses) &&
         bytes_to_compute(node) <= size_of(node.output().dtype());
}

bool joins_equal_parts(const Node& node) {
  constexpr size_t kMostParts = 4;
  const auto is_like_first = [&](Value part) { return part.type() == node.input(0).type(); };
  const auto is_computed = [](Value part) {
    const Value base = part.base();
    return base.producer() != nullptr && base.producer()->is_primitive();
  };
  return node.is("ortbridge.Concat") && node.inputs.size() <= kMostParts &&
         std::ranges::all_of(node.inputs, is_like_first) &&
         std::ranges::any_of(node.inputs, is_computed);
}

class Group {
 public:
  Group(Builder& b, Order& order, Node& root) : b_(b), order_(order), root_(root) {
    members_.insert(&root);
    if (root.is_primitive()) {
      draft_.shape = root.output().shape();
      draft_.results.push_back({{draft_.add(term_of(root, root.inputs))}});
    } else {
      draft_.shape = root.input(0).shape();
      ProgramDraft::Result joined{.axis = normal_axis(root.integer("axis"), root.output().rank())};
      for (Value part : root.inputs) joined.terms.push_back(draft_.read(b, part));
      draft_.results.push_back(joined);
    }
    stored_.push_back(root.output());
  }

  void grow() {
    for (int index = 0; index < draft_.terms.size(); ++index) avoid_copy(index);
    // The latest first: by then, all of its readers that can be members are.
    while (const Node* next = latest_producer()) {
      tried_.insert(next);
      take_in(*next);
    }
  }

  void replace_members() {
    const Values outputs = draft_.emit(b_);
    order_.set(*outputs[0].producer(), order_.of(root_));
    std::vector<std::pair<Value, Value>> replacements;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const ViewChain chain(stored_[i]);
      replacements.emplace_back(chain.base(), chain.invert(b_, outputs[i]));
    }
    for (const auto& [old, replacement] : replacements) b_.graph().replace(old, replacement);
  }

 private:
  ProgramDraft::Term term_of(const Node& node, const Values& operands) {
    ProgramDraft::Term term{std::string(node.op->type()), node.output().dtype()};
    for (Value operand : operands) term.operands.push_back(draft_.read(b_, operand));
    return term;
  }

  const Node* latest_producer() const {
    const Node* latest = nullptr;
    for (const ProgramDraft::Term& term : draft_.terms) {
      const Node* node = term.input ? term.input.base().producer() : nullptr;
      if (node == nullptr || !node->is_primitive() || tried_.contains(node)) continue;
      if (latest == nullptr || order_.of(*node) > order_.of(*latest)) latest = node;
    }
    return latest;
  }

  bool reshape(const Shape& shape) {
    if (shape == draft_.shape || !draft_.reshape(b_, shape)) return false;
    for (Value& value : stored_) value = b_.reshape(value, shape);
    return true;
  }

  void avoid_copy(int index) {
    const Node* view = draft_.terms[index].input.made_by("view.reshape");
    if (view != nullptr && needs_copy(view->output()) && !needs_copy(view->input(0))) {
      reshape(view->input(0).shape());
    }
  }

  // The node's operands as the group would read them, where it reads its result as `view`. Nothing
  // if one of them would then have to be copied.
  std::optional<Values> operands_through(Value view) {
    const ViewChain chain(view);
    Values operands;
    for (Value operand : chain.base().producer()->inputs) {
      const Value moved =
          operand.scalar() ? operand : chain.apply(b_, b_.expand(operand, chain.base().shape()));
      if (needs_copy(moved) && !needs_copy(operand)) return std::nullopt;
      operands.push_back(moved);
    }
    return operands;
  }

  enum class Way { leave, compute, compute_and_store };

  Way way_to_take(const Node& node, const std::vector<int>& reads) const {
    const size_t added = reads.size() * node.inputs.size();
    if (draft_.terms.size() + added > ProgramDraft::kMostTerms ||
        draft_.input_count() + added > ProgramDraft::kMostInputs ||
        order_.expires(node, order_.of(root_))) {
      return Way::leave;
    }
    const Value view = draft_.terms[reads[0]].input;
    const Window window = window_of(view);
    bool repeats = reads.size() > 2 && !node.output().numel().at_least(view.numel() * reads.size());
    for (int d = 0; d < view.rank(); ++d) repeats |= view.size(d) != 1 && window.strides[d] == 0;
    // A thread of a GPU works out one number once, in less time than a launch takes.
    const bool on_gpu = b_.target().has_cuda_kernels();
    if (repeats && !is_small(draft_.shape) && !(on_gpu && node.output().numel() == 1))
      return Way::leave;

    if (has_many_readers(node.output())) return is_widening(node) ? Way::compute : Way::leave;
    std::vector<Reader> others = readers_of(node.output());
    std::erase_if(others, [&](const Reader& reader) { return members_.contains(reader.node); });
    const auto is_pointwise = [](const Reader& reader) { return reader.node->is_primitive(); };
    const auto is_later = [&](const Reader& reader) {
      return order_.of(*reader.node) > order_.of(root_);
    };
    if (others.empty() || is_widening(node) || (on_gpu && is_better_computed_again(node, others))) {
      return Way::compute;
    }
    if (reads.size() == 1 && ViewChain(view).is_invertible() &&
        stored_.size() < ProgramDraft::kMostResults && std::ranges::all_of(others, is_later)) {
      return Way::compute_and_store;
    }
    const bool again = !on_gpu && is_cheap(node) && std::ranges::all_of(others, is_pointwise);
    return again ? Way::compute : Way::leave;
  }

  void take_in(const Node& node) {
    std::vector<int> reads;
    for (int i = 0; i < draft_.terms.size(); ++i) {
      const Value input = draft_.terms[i].input;
      if (input && input.base() == node.output()) reads.push_back(i);
    }
    const Way way = way_to_take(node, reads);
    if (way == Way::leave) return;
    if (!operands_through(draft_.terms[reads[0]].input) && !reshape(node.output().shape())) return;
    std::vector<Values> operands;
    for (const int read : reads) {
      const std::optional<Values> moved = operands_through(draft_.terms[read].input);
      if (!moved) return;
      operands.push_back(*moved);
    }

    // A node that others compute again stays in the graph, and still reads its operands.
    const auto is_member = [&](const Reader& reader) { return members_.contains(reader.node); };
    if (way == Way::compute_and_store) {
      stored_.push_back(draft_.terms[reads[0]].input);
      draft_.results.push_back({{reads[0]}});
    }
    if (way == Way::compute_and_store ||
        (!has_many_readers(node.output()) &&
         std::ranges::all_of(readers_of(node.output()), is_member))) {
      members_.insert(&node);
    }
    const int first_new = static_cast<int>(draft_.terms.size());
    for (size_t i = 0; i < reads.size(); ++i) {
      ProgramDraft::Term term = term_of(node, operands[i]);
      draft_.terms[reads[i]] = std::move(term);
    }
    for (int index = first_new; index < draft_.terms.size(); ++index) avoid_copy(index);
  }

  Builder& b_;
  Order& order_;
  Node& root_;
  ProgramDraft draft_;
  // For each result: what it replaces, viewed in the group's shape.
  Values stored_;
  // The nodes that go away with this group.
  std::unordered_set<const Node*> members_;
  std::unordered_set<const Node*> tried_;
};

}  // namespace

bool passes::fuse_pointwise(Graph& graph) {
  const std::vector<Node*> nodes = graph.nodes();
  Order order(nodes);
  Builder b(graph);
  bool changed = false;
  for (size_t i = nodes.size(); i-- > 0;) {
    Node& node = *nodes[i];
    if (node.removed || !(node.is_primitive() || joins_equal_parts(node))) continue;
    graph.set_position(node.position);
    const int first_new = graph.node_count();
    Group group(b, order, node);
    group.grow();
    group.replace_members();
    graph.remove_unused_since(first_new);
    changed = true;
  }
  return changed;
}

}  // namespace ortbridge
