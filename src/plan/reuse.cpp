#include "plan/reuse.h"

#include <algorithm>
#include <unordered_map>

#include "ir/window.h"
#include "passes/assignment.h"
#include "passes/copy.h"
#include "passes/view_chain.h"

namespace ortbridge::plan {
namespace {

// An operator that writes its first operand, which is a view of `buffer`. It has no operands if
// nothing changes, as in the second half of out[i] += x.
struct Write {
  Value buffer;
  FusedName op = "CopyInto";
  Values inputs;
  Attributes attributes;
};

std::optional<Write> as_write_of_part(Builder& b, const Node& concat) {
  const Value result = concat.output();
  const Shape strides = dense_strides(result.shape());
  Value buffer;
  const auto found = as_assignment(concat, [&](Value part, int axis, const Size& start) {
    const Window window = window_of(part);
    bool stays = is_assigned(window.buffer) && (!buffer || buffer == window.buffer) &&
                 window.buffer.numel() == result.numel() && window.offset == start * strides[axis];
    for (int d = 0; d < part.rank(); ++d) {
      stays = stays && (part.size(d) == 1 || window.strides[d] == strides[d]);
    }
    if (stays) buffer = window.buffer;
    return stays;
  });
  if (!found || !buffer) return std::nullopt;
  const auto& [part, axis, start] = *found;
  if (!part) return Write{buffer};
  const Value place = b.slice(b.reshape(buffer, result.shape()), axis, start, part.size(axis));
  return Write{buffer, "CopyInto", {place, part}};
}

std::optional<Write> as_write(Builder& b, const Node& node) {
  if (node.is("ortbridge.Concat")) return as_write_of_part(b, node);
  const std::optional<FusedName> op = scatter_in_place(node);
  if (!op) return std::nullopt;
  const Window target = window_of(node.input(0));
  const auto overlaps = [&](Value operand) { return operand && operand.base() == target.buffer; };
  if (!target.is_whole() || !is_assigned(target.buffer) ||
      std::any_of(node.inputs.begin() + 1, node.inputs.end(), overlaps)) {
    return std::nullopt;
  }
  return Write{target.buffer, *op, node.inputs, node.attributes};
}

// Walks the graph in an order that it could run in. All readers of a buffer must come before its
// writer in that order, so that the schedule's edges between them close no cycle.
class Reuser {
 public:
  explicit Reuser(Graph& graph) : graph_(graph), b_(graph) {}

  void run() {
    for (Node* node : graph_.nodes()) {
      if (!node->removed && !passed_.contains(node)) visit(*node);
    }
  }

 private:
  void visit(Node& node) {
    graph_.set_position(node.position);
    const std::optional<Write> write = as_write(b_, node);
    // ONNX Runtime gives an output of the graph new memory, and may drop an Identity before it.
    const auto is_ours = [](const Reader& reader) { return reader.node->is_fused(); };
    if (!write || !std::ranges::all_of(readers_of(node.output()), is_ours)) return pass(node);
    if (write->inputs.empty()) {
      return graph_.replace(node.output(), b_.reshape(write->buffer, node.output().shape()));
    }
    if (!bring_readers_forward(write->buffer, node)) return pass(node);
    const Value contents =
        b_.fused(write->op, write->inputs, {write->buffer.type()}, write->attributes)[0];
    contents.producer()->in_place = true;
    graph_.replace(node.output(), b_.reshape(contents, node.output().shape()));
    pass(*contents.producer());
  }

  void pass(const Node& node) {
    if (passed_.contains(&node)) return;
    has_written_input_ = has_written_input_ || (node.effect && node.in_place);
    bool may_wait = node.effect && has_written_input_;
    for (const Node* earlier : node.dependencies()) {
      pass(*earlier);
      may_wait = may_wait || passed_.at(earlier);
    }
    passed_.emplace(&node, may_wait);
  }

  bool can_precede(const Node& node, const Node& writer, int& budget) const {
    if (const auto found = passed_.find(&node); found != passed_.end()) return !found->second;
    --budget;
    return &node != &writer && !node.effect && budget >= 0 &&
           std::ranges::all_of(node.dependencies(), [&](const Node* earlier) {
             return can_precede(*earlier, writer, budget);
           });
  }

  // A reader that cannot run before the writer gets a copy of what it reads, if that is little.
  bool bring_readers_forward(Value buffer, const Node& writer) {
    constexpr int kMostMoved = 256;
    std::vector<Reader> early, late;
    Size copied = 0;
    for (const Reader& reader : readers_of(buffer)) {
      if (reader.node == &writer) continue;
      if (reader.node->is("return") || std::ranges::count(reader.node->inputs, reader.view) == 0) {
        return false;
      }
      int budget = kMostMoved;
      if (can_precede(*reader.node, writer, budget)) {
        early.push_back(reader);
      } else if (ViewChain(reader.view).waits()) {
        return false;
      } else {
        late.push_back(reader);
        copied = copied + reader.view.numel();
      }
    }
    if (!buffer.numel().at_least(copied * 2)) return false;
    for (const Reader& reader : early) pass(*reader.node);
    for (const Reader& reader : late) {
      const Value copy = dense_copy(b_, reader.view);
      pass(*copy.producer());
      Values inputs = reader.node->inputs;
      std::ranges::replace(inputs, reader.view, copy);
      graph_.set_inputs(*reader.node, inputs);
    }
    return true;
  }

  Graph& graph_;
  Builder b_;
  // The nodes so far. True for one that follows a write to an input: that write waits for the
  // input's readers, which may come at any later point.
  std::unordered_map<const Node*, bool> passed_;
  bool has_written_input_ = false;
};

}  // namespace

bool is_assigned(Value buffer) {
  const Node* node = buffer.producer();
  return node != nullptr && !node->effect &&
         (node->in_place || node->is("ortbridge.Concat") || scatter_in_place(*node));
}

void reuse_assigned_buffers(Graph& graph) { Reuser(graph).run(); }

}  // namespace ortbridge::plan
