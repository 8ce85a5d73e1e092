#include "plan/schedule.h"

#include <algorithm>

namespace ortbridge::plan {
namespace {

void order_writes_and_effects(Graph& graph) {
  const Node* previous = nullptr;
  for (Node* node : graph.nodes()) {
    if (node->effect) {
      if (previous != nullptr) graph.add_after(*node, previous->output());
      previous = node;
    }
    if (!node->in_place) continue;
    const Value buffer = node->input(1);  // Input 0 is the view table.
    for (const Node* user : std::vector(buffer.users())) {
      const bool reads = std::ranges::count(user->inputs, buffer) != 0;
      if (reads && user != node && !user->outputs.empty()) graph.add_after(*node, user->output());
    }
  }
}

}  // namespace

std::vector<Node*> schedule(Graph& graph) {
  order_writes_and_effects(graph);
  const std::vector<Node*> nodes = graph.nodes();
  std::vector<int> depth(graph.node_count());
  std::vector<Node*> stack;
  for (Node* node : nodes) {
    for (const Node* earlier : node->dependencies()) {
      depth[node->id] = std::max(depth[node->id], depth[earlier->id] + 1);
    }
    const auto is_returned = [](Value value) {
      return std::ranges::any_of(value.users(),
                                 [](const Node* user) { return user->is("return"); });
    };
    if (node->effect || std::ranges::any_of(node->outputs, is_returned)) stack.push_back(node);
  }
  std::ranges::reverse(stack);

  // Depth first from each result, along the longest chain first: what hangs on a short chain, such
  // as a recomputed activation, then comes right before its reader.
  enum State : char { unseen, open, placed };
  std::vector<State> states(graph.node_count(), unseen);
  std::vector<Node*> order;
  while (!stack.empty()) {
    Node* node = stack.back();
    if (states[node->id] != unseen) {
      if (std::exchange(states[node->id], placed) == open) order.push_back(node);
      stack.pop_back();
      continue;
    }
    states[node->id] = open;
    std::vector<Node*> earlier = node->dependencies();
    std::erase_if(earlier, [&](const Node* other) { return states[other->id] != unseen; });
    std::ranges::stable_sort(earlier, {}, [&](const Node* other) { return depth[other->id]; });
    stack.insert(stack.end(), earlier.begin(), earlier.end());
  }
  return order;
}

void enforce(Graph& graph, const std::vector<Node*>& order) {
  const Node* previous = nullptr;
  for (Node* node : order) {
    if (!node->is_fused()) continue;
    // The chain implies these edges, and they would keep their values alive.
    node->after.clear();
    if (previous != nullptr && std::ranges::count(node->dependencies(), previous) == 0) {
      graph.add_after(*node, previous->output());
    }
    previous = node;
  }
}

std::vector<int> last_reads(const Graph& graph, const std::vector<Node*>& order) {
  std::vector<int> counts(graph.value_count());
  int count = 0;
  for (const Node* node : order) {
    count += node->is_fused();
    for (Value input : node->inputs) {
      // An input that has been written is the same memory.
      while (input && input.producer() != nullptr && input.producer()->in_place &&
             input.producer()->effect) {
        input = input.producer()->input(1);
      }
      if (input) counts[input.id()] = count;
    }
  }
  return counts;
}

std::vector<int> announce_last_reads(const Graph& graph, const std::vector<Node*>& order) {
  constexpr int64_t kFewestBytes = 32 << 10;
  std::vector<Node*> kernels = order;
  std::erase_if(kernels, [](const Node* node) { return !node->is_fused(); });
  std::vector<int> counts = last_reads(graph, order);
  for (Value input : graph.inputs()) {
    const Size bytes = input.numel() * static_cast<int64_t>(size_of(input.dtype()));
    // ONNX Runtime runs its own nodes when it likes, and a Reshape's result is its operand's
    // memory.
    const auto is_safe = [&](const Node* user) {
      return user->is_fused() && !(user->in_place && user->input(1) == input);
    };
    int& count = counts[input.id()];
    if (input.frozen() || (bytes.is_constant() && bytes.value() < kFewestBytes) ||
        !std::ranges::all_of(input.users(), is_safe)) {
      count = 0;
    }
    if (count > 0) kernels[count - 1]->attributes["progress"] = int64_t{count};
  }
  return counts;
}

}  // namespace ortbridge::plan
