// Finds RMS normalization that was written out by hand, and the gradient that autograd made of it.
// The weight joins them in fuse_norm_affine.cpp.
#include "ops/norm/norm.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

Pattern along_rows(const char* kind, const Pattern& x) {
  return op("ortbridge.Reduce", {x}).where([kind](Value result) {
    const Node& node = *result.producer();
    return node.text("kind") == kind && node.integers("axes") == Integers{result.rank() - 1};
  });
}

Shape column_of(Value x) {
  Shape shape = x.shape();
  shape.back() = 1;
  return shape;
}

// Whether `number` is the size, as a float.
bool holds(Value number, const Size& size) {
  if (size.is_constant()) return number.scalar() == static_cast<double>(size.value());
  const Node* cast = number.base().made_by("pointwise.cast");
  const Node* sizes = cast != nullptr ? cast->input(0).base().made_by("sizes") : nullptr;
  return sizes != nullptr && sizes->sizes("sizes") == Shape{size};
}

bool fuse_forward(Graph& graph) {
  const Pattern x, epsilon = any_number();
  const Pattern square = along_rows("mean", x * x) + epsilon;
  const Pattern root = op("pointwise.sqrt", {square});
  const Pattern rstd = op("pointwise.rsqrt", {square}) | 1.0 / root;
  return rewrite(graph, x * rstd | x / root, [&](Builder& b, const Match& m) -> Value {
    if (m[square].shape() != column_of(m[x]) || m.root().type() != m[x].type()) return {};
    const Norm::Results results = Norm{false, m.number(epsilon), m[x]}.build(b, true);
    if (m[rstd] && m[rstd].type() == results.rstd.type()) graph.replace(m[rstd], results.rstd);
    return results.y;
  });
}

// The pattern equals RMSNormGrad whatever `rstd` is, so it need not be traced to the forward graph.
bool fuse_backward(Graph& graph) {
  const Pattern dy, x, rstd, addend, length;
  const Pattern direct = dy * rstd;
  const Pattern slope = along_rows("sum", dy * x) * -0.5 * (rstd * rstd * rstd) / length;
  const Pattern dx = slope * (x * 2.0) + (direct | (addend + direct));
  return rewrite(graph, dx, [&](Builder& b, const Match& m) -> Value {
    const Type& type = m[x].type();
    if (m[dy].type() != type || m.root().type() != type || m[rstd].shape() != column_of(m[x]) ||
        !holds(m[length], type.shape.back())) {
      return {};
    }
    return NormGrad{.dy = m[dy], .x = m[x], .rstd = m[rstd], .addend = m[addend]}.build(b).dx;
  });
}

}  // namespace

bool passes::fuse_rms_norm(Graph& graph) {
  const bool changed = fuse_backward(graph);
  return fuse_forward(graph) || changed;
}

}  // namespace ortbridge
