// Rows that are gathered only to be summed into other rows, perhaps with a weight each, are never
// stored. In a graph network they would be the largest tensor by far.
#include "ops/definition.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

const Define kAddGathered("AddGathered", {.has_kernel = always});

// One value for each of `count` rows, if x has one column or repeats one. Otherwise null.
Value one_for_each_row(Builder& b, Value x, const Size& count) {
  if (const Node* repeated = x.made_by("view.expand")) x = repeated->input(0);
  return x.shape() == Shape{count, 1} ? b.flatten(x) : Value();
}

bool works_on_rows(const Node& node, size_t operands) {
  return node.inputs.size() == operands && node.integer("axis", 0) == 0 && !node.has("skip") &&
         node.output().rank() == 2 && node.input(0).rank() == 2 &&
         node.output().dtype() == DType::float32;
}

}  // namespace

bool passes::add_gathered_rows(Graph& graph) {
  const Pattern x, weights;
  const Pattern rows = op("ortbridge.GatherSlices").used_once();
  const Pattern values = rows | (rows * weights).used_once();
  const Pattern sums =
      op("ortbridge.ScatterSlices", {x, values}) | op("ortbridge.ScatterElements", {x, values});
  return rewrite(graph, sums, [&](Builder& b, const Match& m) {
    const Node &scatter = *m.root().producer(), &gather = m.node(rows);
    if (!works_on_rows(scatter, 3) || !works_on_rows(gather, 2) ||
        scatter.text("reduction") != "add") {
      return Value();
    }
    const Size count = m[rows].size(0);
    const Shape shape{count, m[x].size(1)};
    Value targets = scatter.input(2);
    if (scatter.is("ortbridge.ScatterElements")) {
      targets = targets.shape() == shape ? one_for_each_row(b, targets, count) : Value();
    }
    const Value factors = m[weights] ? one_for_each_row(b, m[weights], count) : Value();
    if (!targets || targets.shape() != Shape{count} || m[rows].shape() != shape ||
        scatter.input(1).shape() != shape || (m[weights] && !factors)) {
      return Value();
    }
    const Values operands{m[x], gather.input(0), b.cast(gather.input(1), DType::int64),
                          b.cast(targets, DType::int64), factors};
    return b.fused("AddGathered", operands, {m.root().type()},
                   {{"wrap_sources", gather.integer("wrap", 0)},
                    {"wrap_targets", scatter.integer("wrap", 0)}})[0];
  });
}

}  // namespace ortbridge
