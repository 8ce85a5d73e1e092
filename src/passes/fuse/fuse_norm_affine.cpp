// Moves a weight or bias that is applied beside a norm into it, and likewise for its gradient.
#include "ops/norm/norm.h"
#include "ops/reduce/reduction.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

// Whether `vector` has one element for each column of x.
bool is_per_column(Value vector, Value x) {
  return vector.rank() > 0 && vector.size(-1) == x.size(-1) && vector.numel() == x.size(-1);
}

bool absorb_after(Graph& graph, bool is_weight) {
  const Pattern y = (op("ortbridge.RMSNorm") | op("ortbridge.LayerNorm")).used_once(), vector;
  return rewrite(graph, is_weight ? y * vector : y + vector, [&](Builder& b, const Match& m) {
    Node& node = m.node(y);
    Norm norm = *Norm::of(node);
    if (norm.bias || (is_weight && norm.weight) || !is_per_column(m[vector], m[y]) ||
        m.root().type() != m[y].type() || is_made_from(m[vector], node)) {
      return Value();
    }
    (is_weight ? norm.weight : norm.bias) = b.flatten(m[vector]);
    return norm.replace(b, node).y;
  });
}

// The sum over all rows of dy * x * rstd, if the graph has it.
Value find_weight_gradient(const NormGrad& grad) {
  const auto exactly = [](Value wanted) {
    return Pattern().where([wanted](Value value) { return value == wanted; });
  };
  const Pattern terms = exactly(grad.dy) * (exactly(grad.x) * exactly(grad.rstd));
  Integers rows = all_axes(grad.x);
  rows.pop_back();
  for (const Node* product : grad.dy.users()) {
    if (!product->is("pointwise.mul") || !match(terms, product->output())) continue;
    for (const Node* total : product->output().users()) {
      if (total->is("ortbridge.Reduce") && total->text("kind") == "sum" &&
          total->integers("axes") == rows) {
        return total->output();
      }
    }
  }
  return {};
}

bool absorb_into_gradient(Graph& graph) {
  const Pattern dy, weight;
  const Pattern dx = op("ortbridge.RMSNormGrad", {dy * weight});
  return rewrite(graph, dx, [&](Builder& b, const Match& m) {
    NormGrad grad = *NormGrad::of(m.node(dx));
    if (grad.weight || m.node(dx).outputs.size() > 1 || m[dy].type() != grad.x.type() ||
        !is_per_column(m[weight], grad.x)) {
      return Value();
    }
    grad.dy = m[dy];
    grad.weight = b.flatten(m[weight]);
    Value dweight = find_weight_gradient(grad);
    if (dweight && depends_on(m.node(dx), *dweight.producer())) dweight = {};
    grad.weight_grad = static_cast<bool>(dweight);
    const NormGrad::Results results = grad.build(b);
    if (dweight) graph.replace(dweight, b.reshape(results.dweight, dweight.shape()));
    return results.dx;
  });
}

}  // namespace

bool passes::fuse_norm_affine(Graph& graph) {
  const bool weights = absorb_after(graph, true);
  const bool biases = absorb_after(graph, false);
  return absorb_into_gradient(graph) || weights || biases;
}

}  // namespace ortbridge
