// The pattern engine that all passes share:
//
//   const Pattern x;
//   return rewrite(graph, x * op("pointwise.sigmoid", {x}),
//                  [&](Builder& b, const Match& m) { return silu(b, m[x]); });
#pragma once

#include <functional>
#include <memory>

#include "ir/rewrite.h"

namespace ortbridge {

// Describes a value. A pattern that appears twice matches the same value both times.
class Pattern {
 public:
  // Any value.
  Pattern();
  // A constant whose elements are all this number, to float32's precision.
  Pattern(double number);  // NOLINT(google-explicit-constructor)

  Pattern where(std::function<bool(Value)> test) const;
  // The same, if the value has exactly one use.
  Pattern used_once() const;

  struct Rule;
  explicit Pattern(Rule rule);
  const Rule& rule() const { return *rule_; }

 private:
  std::shared_ptr<const Rule> rule_;
};

// The first output of a node whose first inputs match `inputs`. The operands of a commutative
// primitive match in either order.
Pattern op(OpName name, std::vector<Pattern> inputs = {});
// Any constant whose elements are all one number. Read it with Match::number.
Pattern any_number();
// The first that matches.
Pattern operator|(const Pattern& a, const Pattern& b);
Pattern operator+(const Pattern& a, const Pattern& b);
Pattern operator*(const Pattern& a, const Pattern& b);
Pattern operator/(const Pattern& a, const Pattern& b);

class Match {
 public:
  // Null if the pattern is in an alternative that was not taken.
  Value operator[](const Pattern& pattern) const;
  Node& node(const Pattern& pattern) const { return *(*this)[pattern].producer(); }
  double number(const Pattern& pattern) const { return (*this)[pattern].scalar().value(); }
  // What the whole pattern matched.
  Value root() const { return bound_.front().second; }

 private:
  friend class Matcher;
  std::vector<std::pair<const Pattern::Rule*, Value>> bound_;
};

std::optional<Match> match(const Pattern& pattern, Value value);

// Replaces each value that matches, from the inputs towards the outputs. `replacement` gives null
// to decline, and then sees the pattern's other ways to match. It may replace further values
// itself. Gives whether anything changed.
bool rewrite(Graph& graph, const Pattern& pattern,
             const std::function<Value(Builder&, const Match&)>& replacement);

// Whether `node` needs `earlier` to have run. Check this before merging two nodes into one.
bool depends_on(const Node& node, const Node& earlier);
// Whether `value`, which may be null, is a result of `node` or needs one.
inline bool is_made_from(Value value, const Node& node) {
  const Node* producer = value ? value.producer() : nullptr;
  return producer != nullptr && (producer == &node || depends_on(*producer, node));
}

}  // namespace ortbridge
