#include "plan/prologue.h"

#include <algorithm>
#include <numeric>

#include "ir/builder.h"

namespace ortbridge::plan {
namespace {

// Masks and tables of positions are worth keeping. A tensor as large as an activation is not.
constexpr int64_t kLargestKeptConstant = int64_t{1} << 20;

enum class Origin : char { varying, constants, weights };

Origin origin_of(const Node& node, const std::vector<Origin>& origins) {
  if (node.effect || !node.after.empty() || node.is("sizes")) {
    return Origin::varying;
  }
  Origin origin = Origin::constants;
  for (Value input : node.inputs) {
    if (!input) continue;
    if (origins[input.id()] == Origin::varying) return Origin::varying;
    origin = std::max(origin, origins[input.id()]);
  }
  for (const auto& [name, attribute] : node.attributes) {
    const auto* sizes = std::get_if<Shape>(&attribute);
    if (sizes != nullptr && !is_constant(*sizes)) return Origin::varying;
  }
  for (Value output : node.outputs) {
    if (!is_constant(output.shape())) return Origin::varying;
    const bool stored = !node.is_view() && !node.is("Constant");
    if (stored && origin == Origin::constants &&
        output.numel().value() * size_of(output.dtype()) > kLargestKeptConstant) {
      return Origin::varying;
    }
  }
  return origin;
}

bool is_read_at_each_call(Value value, const std::vector<Origin>& origins) {
  return std::ranges::any_of(value.users(), [&](const Node* user) {
    if (user->outputs.empty() || origins[user->output().id()] == Origin::varying) return true;
    return user->is_view() && is_read_at_each_call(user->output(), origins);
  });
}

// Each recipe makes its own constants and views, as they cost nothing.
bool is_computed(Value value) {
  return value && value.base().producer() != nullptr && !value.base().made_by("Constant");
}

class RecipeWriter {
 public:
  explicit RecipeWriter(const Target& target) : recipe_{std::make_unique<Graph>(target)} {}

  void add(const Node& node) {
    Values inputs;
    for (Value input : node.inputs) inputs.push_back(twin_of(input));
    recipe_.graph->set_position(recipe_.graph->node_count());
    const Values outputs = Builder(*recipe_.graph).rebuild(node, inputs);
    for (Value output : node.outputs) twins_[output.id()] = outputs[output.index()];
  }

  void add_output(Value value, int place) {
    recipe_.graph->add_output(twin_of(value));
    recipe_.places.push_back(place);
  }

  Recipe take() { return std::move(recipe_); }

 private:
  Value twin_of(Value value) {
    if (!value) return value;
    if (twins_.contains(value.id())) return twins_[value.id()];
    if (value.producer() != nullptr) {
      add(*value.producer());
      return twins_[value.id()];
    }
    const std::string name = "weight_" + std::to_string(recipe_.sources.size());
    recipe_.sources.push_back(value.name());
    return twins_[value.id()] = recipe_.graph->add_input(name, value.type(), true);
  }

  Recipe recipe_;
  std::map<int, Value> twins_;
};

}  // namespace

std::vector<Recipe> separate_recipes(Graph& prologue) {
  const std::vector<Node*> nodes = prologue.nodes();
  std::vector<int> leaders(prologue.node_count());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto leader_of = [&](const Node* node) {
    int id = node->id;
    while (leaders[id] != id) id = leaders[id] = leaders[leaders[id]];
    return id;
  };
  for (const Node* node : nodes) {
    for (Value input : node->inputs) {
      if (is_computed(input)) leaders[leader_of(input.producer())] = leader_of(node);
    }
  }
  std::map<int, RecipeWriter> writers;
  const auto writer_for = [&](const Node* node) -> RecipeWriter& {
    return writers.try_emplace(leader_of(node), prologue.target()).first->second;
  };
  for (const Node* node : nodes) {
    if (is_computed(node->output())) writer_for(node).add(*node);
  }
  for (int place = 0; Value output : prologue.outputs()) {
    writer_for(output.producer()).add_output(output, place++);
  }
  std::vector<Recipe> recipes;
  recipes.reserve(writers.size());
  for (auto& [leader, writer] : writers) recipes.push_back(writer.take());
  return recipes;
}

std::unique_ptr<Graph> split_prologue(Graph& graph,
                                      const std::function<bool(const Node&)>& may_move) {
  const std::vector<Node*> nodes = graph.nodes();
  std::vector<Origin> origins(graph.value_count(), Origin::varying);
  auto prologue = std::make_unique<Graph>(graph.target());
  Builder b(*prologue);
  Values twins(graph.value_count());
  for (Value input : graph.inputs()) {
    if (!input.frozen()) continue;
    origins[input.id()] = Origin::weights;
    twins[input.id()] = prologue->add_input(input.name(), input.type(), true);
  }
  for (const Node* node : nodes) {
    const Origin origin = origin_of(*node, origins);
    if (origin == Origin::varying || (may_move && !may_move(*node))) continue;
    Values inputs;
    for (Value input : node->inputs) inputs.push_back(input ? twins[input.id()] : input);
    prologue->set_position(node->position);
    const Values outputs = b.rebuild(*node, inputs);
    for (Value output : node->outputs) {
      origins[output.id()] = origin;
      twins[output.id()] = outputs[output.index()];
    }
  }

  Values kept;
  for (const Node* node : nodes) {
    if (node->is_view() || node->is("Constant")) continue;
    for (Value output : node->outputs) {
      if (twins[output.id()] && is_read_at_each_call(output, origins)) kept.push_back(output);
    }
  }
  for (Value value : kept) {
    const std::string name = "prepared_" + std::to_string(prologue->outputs().size());
    prologue->add_output(twins[value.id()]);
    graph.replace(value, graph.add_input(name, value.type(), true));
  }
  return kept.empty() ? nullptr : std::move(prologue);
}

}  // namespace ortbridge::plan
