#include "passes/pattern.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_set>

namespace ortbridge {

// All parts that are present must hold.
struct Pattern::Rule {
  std::function<bool(Value)> test;
  std::optional<OpName> op;
  std::vector<Pattern> inputs;
  std::vector<Pattern> alternatives;
};

// Backtracks: `then` matches the rest of the pattern, and its failure undoes a choice made here.
class Matcher {
 public:
  using Then = std::function<bool()>;

  bool visit(const Pattern& pattern, Value value, const Then& then) {
    if (!value) return false;
    if (const Value earlier = found[pattern]) return earlier == value && then();
    const Pattern::Rule& rule = pattern.rule();
    if (rule.op && (value.made_by(*rule.op) == nullptr || value.index() != 0)) {
      return false;
    }
    found.bound_.emplace_back(&rule, value);
    const Then tested = [&] { return (!rule.test || rule.test(value)) && then(); };
    if (visit_parts(rule, value, tested)) return true;
    found.bound_.pop_back();
    return false;
  }

  Match found;

 private:
  bool visit_parts(const Pattern::Rule& rule, Value value, const Then& then) {
    if (!rule.alternatives.empty()) {
      return std::ranges::any_of(rule.alternatives,
                                 [&](const Pattern& one) { return visit(one, value, then); });
    }
    if (rule.inputs.empty()) return then();
    const Values inputs = value.producer()->inputs;
    if (inputs.size() < rule.inputs.size()) return false;
    return visit_inputs(rule.inputs, inputs, 0, then) ||
           (commutes(*value.producer()) &&
            visit_inputs(rule.inputs, {inputs[1], inputs[0]}, 0, then));
  }

  bool visit_inputs(const std::vector<Pattern>& patterns, const Values& inputs, size_t i,
                    const Then& then) {
    if (i == patterns.size()) return then();
    return visit(patterns[i], inputs[i],
                 [&] { return visit_inputs(patterns, inputs, i + 1, then); });
  }

  static bool commutes(const Node& node) {
    constexpr std::string_view kNames[] = {"add", "mul",     "eq",     "ne",     "max",
                                           "min", "bit_and", "bit_or", "bit_xor"};
    return node.is_primitive() && std::ranges::count(kNames, node.op->type()) != 0;
  }
};

Pattern::Pattern() : Pattern(Rule{}) {}

Pattern::Pattern(Rule rule) : rule_(std::make_shared<const Rule>(std::move(rule))) {}

Pattern::Pattern(double number)
    : Pattern(Rule{.test = [number](Value value) {
        const std::optional<double> held = value.scalar();
        return held && (*held == number || (std::isfinite(number) &&
                                            std::abs(*held - number) <= 2e-7 * std::abs(number)));
      }}) {}

Pattern Pattern::where(std::function<bool(Value)> test) const {
  return Pattern(Rule{.test = std::move(test), .alternatives = {*this}});
}

Pattern Pattern::used_once() const {
  return where([](Value value) { return value.only_user() != nullptr; });
}

Pattern op(OpName name, std::vector<Pattern> inputs) {
  return Pattern({.op = name, .inputs = std::move(inputs)});
}

Pattern any_number() {
  return Pattern().where([](Value value) { return value.scalar().has_value(); });
}

Pattern operator|(const Pattern& a, const Pattern& b) {
  return Pattern(Pattern::Rule{.alternatives = {a, b}});
}
Pattern operator+(const Pattern& a, const Pattern& b) { return op("pointwise.add", {a, b}); }
Pattern operator*(const Pattern& a, const Pattern& b) { return op("pointwise.mul", {a, b}); }
Pattern operator/(const Pattern& a, const Pattern& b) { return op("pointwise.div", {a, b}); }

Value Match::operator[](const Pattern& pattern) const {
  for (const auto& [rule, value] : bound_) {
    if (rule == &pattern.rule()) return value;
  }
  return {};
}

std::optional<Match> match(const Pattern& pattern, Value value) {
  Matcher matcher;
  if (!matcher.visit(pattern, value, [] { return true; })) return std::nullopt;
  return matcher.found;
}

bool rewrite(Graph& graph, const Pattern& pattern,
             const std::function<Value(Builder&, const Match&)>& replacement) {
  Builder b(graph);
  bool changed = false;
  for (Node* node : graph.nodes()) {
    graph.set_position(node->position);
    for (Value output : Values(node->outputs)) {
      if (output.users().empty()) continue;
      Matcher matcher;
      const auto replace = [&] {
        const int first_new = graph.node_count();
        const Value value = replacement(b, matcher.found);
        if (value) graph.replace(output, value);
        graph.remove_unused_since(first_new);
        return value && value != output;
      };
      changed = matcher.visit(pattern, output, replace) || changed;
    }
  }
  return changed;
}

bool depends_on(const Node& node, const Node& earlier) {
  // Searching from both ends at once stops as soon as either side runs out.
  std::unordered_set<const Node*> above{&node};
  std::unordered_set<const Node*> below{&earlier};
  std::deque<const Node*> up{&node};
  std::deque<const Node*> down{&earlier};
  for (; !up.empty() && !down.empty(); up.pop_front(), down.pop_front()) {
    for (const Node* next : up.front()->dependencies()) {
      if (below.contains(next)) return true;
      if (above.insert(next).second) up.push_back(next);
    }
    for (Value output : down.front()->outputs) {
      for (const Node* next : output.users()) {
        if (above.contains(next)) return true;
        if (below.insert(next).second) down.push_back(next);
      }
    }
  }
  return false;
}

}  // namespace ortbridge
