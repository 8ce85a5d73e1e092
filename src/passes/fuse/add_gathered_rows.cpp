// Rows that are gathered only to be summed into other rows, perhaps with a weight each, are read
// from where they lie. In a graph network they would be the largest tensor by far.
#include "ops/definition.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

const Define kAddGathered("AddGathered", {.has_kernel = always});

// x without the axes along which it only repeats, in the given rank.
Value unexpanded(Builder& b, Value x, int rank) {
  if (const Node* repeated = x.made_by("view.expand")) x = repeated->input(0);
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - shape.size(), 1);
  return b.reshape(x, shape);
}

// Of values of this shape: one for each row, or with `heads` perhaps one for each place along the
// second of three axes. Otherwise null.
Value one_for_each_row(Builder& b, Value x, const Shape& shape, bool heads) {
  x = unexpanded(b, x, static_cast<int>(shape.size()));
  if (x.size(0) == shape[0] && x.numel() == shape[0]) return b.flatten(x);
  const bool has_heads = heads && x.shape() == Shape{shape[0], shape[1], 1} && shape[1].at_least(1);
  return has_heads ? b.squeeze(x, 2) : Value();
}

bool works_on_rows(const Node& node, size_t operands) {
  return node.inputs.size() == operands && node.integer("axis", 0) == 0 && !node.has("skip") &&
         node.output().rank() >= 2 && node.input(0).rank() == node.output().rank();
}

// The kernel reads float32, so all of a narrow source would be widened. A table may be too large.
bool pays_to_widen(const Node& gather) {
  const Value source = gather.input(0);
  return source.dtype() == DType::float32 ||
         (is_half(source.dtype()) && (!source.size(0).is_constant() ||
                                      gather.output().size(0).at_least(source.size(0).value())));
}

Value as_matrix(Builder& b, Value x) {
  return b.reshape(x, {x.size(0), product(Shape(x.shape().begin() + 1, x.shape().end()))});
}

}  // namespace

bool passes::add_gathered_rows(Graph& graph) {
  const Pattern x, weights;
  const Pattern gathered = op("ortbridge.GatherSlices");
  const Pattern rows = gathered | op("pointwise.cast", {gathered});
  const Pattern values = rows | (rows * weights).used_once();
  const Pattern sums =
      op("ortbridge.ScatterSlices", {x, values}) | op("ortbridge.ScatterElements", {x, values});
  return rewrite(graph, sums, [&](Builder& b, const Match& m) {
    const Node &scatter = *m.root().producer(), &gather = m.node(gathered);
    if (!works_on_rows(scatter, 3) || !works_on_rows(gather, 2) ||
        scatter.text("reduction") != "add" || m.root().dtype() != DType::float32 ||
        !pays_to_widen(gather)) {
      return Value();
    }
    const Size count = m[rows].size(0);
    Shape shape = m[x].shape();
    shape[0] = count;
    Value targets = scatter.input(2);
    if (scatter.is("ortbridge.ScatterElements")) {
      targets = targets.shape() == shape ? one_for_each_row(b, targets, shape, false) : Value();
    }
    const Value factors = m[weights] ? one_for_each_row(b, m[weights], shape, true) : Value();
    if (!targets || targets.shape() != Shape{count} || m[rows].shape() != shape ||
        scatter.input(1).shape() != shape || (m[weights] && !factors)) {
      return Value();
    }
    const Values operands{as_matrix(b, m[x]), as_matrix(b, b.widen(gather.input(0))),
                          b.cast(gather.input(1), DType::int64), b.cast(targets, DType::int64),
                          factors};
    const Attributes attributes{{"wrap_sources", gather.integer("wrap", 0)},
                                {"wrap_targets", scatter.integer("wrap", 0)}};
    return b.reshape(b.fused("AddGathered", operands, {operands[0].type()}, attributes)[0],
                     m.root().shape());
  });
}

}  // namespace ortbridge
