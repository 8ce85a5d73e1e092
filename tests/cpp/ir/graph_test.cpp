#include <gtest/gtest.h>

#include <algorithm>

#include "ir/window.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "plan/prologue.h"
#include "plan/schedule.h"

namespace ortbridge {
namespace {

class GraphTest : public ::testing::Test {
 protected:
  Value input(const Shape& shape, bool frozen = false) {
    return graph.add_input("x" + std::to_string(graph.inputs().size()), {DType::float32, shape},
                           frozen);
  }
  static std::string ops_of(const std::vector<Node*>& nodes) {
    std::string ops;
    for (const Node* node : nodes) {
      if (!node->is("Constant")) ops += std::string(node->op->type()) + " ";
    }
    return ops;
  }

  Graph graph{Target{}};
  Builder b{graph};
};

TEST_F(GraphTest, HeadsAreAWindowOfTheirProjection) {
  const Size rows = Size::symbol("rows", 2);
  const Value packed = input({rows * 5, 24});
  const Value keys = b.slice(packed, 1, 8, 8);
  const Window window = window_of(b.swap_axes(b.reshape(keys, {rows, 5, 2, 4}), 1, 2));
  EXPECT_EQ(window.buffer, packed);
  EXPECT_EQ(window.offset, 8);
  EXPECT_EQ(window.strides, (Shape{120, 4, 24, 1}));
}

TEST_F(GraphTest, AReshapeThatStridesCannotExpressStartsANewBuffer) {
  const Value transposed = b.swap_axes(input({3, 4}), 0, 1);
  EXPECT_EQ(window_of(b.flatten(transposed)).buffer, transposed);
}

TEST_F(GraphTest, APatternBacktracksOverCommutedOperands) {
  const Value x = input({3});
  const Value y = input({3});
  graph.add_output(b.sigmoid(x) * x + b.sigmoid(x) * y);
  const Pattern any;
  EXPECT_TRUE(rewrite(graph, any * op("pointwise.sigmoid", {any}),
                      [&](Builder& builder, const Match& m) { return builder.tanh(m[any]); }));
  EXPECT_EQ(ops_of(graph.nodes()), "sigmoid mul tanh add ");
}

TEST_F(GraphTest, ADeclinedRewriteLeavesNoUsers) {
  const Value x = input({3});
  graph.add_output(b.exp(x));
  EXPECT_FALSE(rewrite(graph, op("pointwise.exp"), [&](Builder& builder, const Match&) {
    builder.sin(x);
    return Value();
  }));
  EXPECT_EQ(x.users().size(), 1);
}

TEST_F(GraphTest, EqualNodesMergeButEffectsDoNot) {
  const Value x = input({3});
  graph.add_output(b.exp(x * 2) + b.exp(x * 2));
  b.check(b.lt(x, 1), "first");
  b.check(b.lt(x, 1), "first");
  passes::run(graph, passes::Stage::simplify, true);
  const std::vector<Node*> nodes = graph.nodes();
  EXPECT_EQ(std::ranges::count(nodes, "pointwise.exp", &Node::name), 1);
  EXPECT_EQ(std::ranges::count(nodes, "ortbridge.Assert", &Node::name), 2);
}

TEST_F(GraphTest, ARecomputedValueIsScheduledRightBeforeItsReader) {
  const Value recomputed = b.exp(input({3}));
  graph.add_output(b.cos(b.sin(input({3}))) * recomputed);
  EXPECT_EQ(ops_of(plan::schedule(graph)), "sin cos exp mul ");
}

TEST_F(GraphTest, ThePrologueTakesWorkOnWeightsButNoLargeConstant) {
  const Value ramp = b.cast(b.iota(1 << 20), DType::float32);
  graph.add_output(input({1 << 20}) * ramp + b.exp(input({1}, true)));
  EXPECT_EQ(ops_of(plan::split_prologue(graph)->nodes()), "exp ");
}

}  // namespace
}  // namespace ortbridge
