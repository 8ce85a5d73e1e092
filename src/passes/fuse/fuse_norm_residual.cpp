// Makes one pass over memory of dropout, the residual sum and the norm that follows, and of the
// same three in the backward graph.
#include "ops/norm/norm.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

Pattern dropout_factors(const Pattern& seed) {
  return op("ortbridge.Random", {seed}).where([](Value draw) { return draw.producer()->has("p"); });
}

bool absorb_sum(Graph& graph) {
  const Pattern x, residual, seed, factors = dropout_factors(seed);
  const Pattern dropped = (x * factors).used_once() + residual;
  const Pattern plain = x + residual;
  const Pattern y = op("ortbridge.LayerNorm") | op("ortbridge.RMSNorm");
  return rewrite(graph, y, [&](Builder& b, const Match& whole) {
    Norm norm = *Norm::of(whole.node(y));
    const Value sum = norm.x;
    std::optional<Match> found = match(dropped, sum);
    if (!found || (*found)[factors].type() != sum.type()) found = match(plain, sum);
    if (!found || norm.residual || norm.seed) return Value();
    const Match& m = *found;
    // The sum's readers will come after the norm, so none may be among its operands.
    if (m[x].type() != sum.type() || m[residual].type() != sum.type() ||
        is_made_from(norm.weight, *sum.producer()) || is_made_from(norm.bias, *sum.producer())) {
      return Value();
    }
    norm.x = m[x];
    norm.residual = m[residual];
    norm.seed = m[seed];
    if (m[seed]) norm.dropout = m.node(factors).real("p");
    const Norm::Results results = norm.replace(b, whole.node(y), sum.users().size() > 1);
    if (results.sum) graph.replace(sum, results.sum);
    return results.y;
  });
}

Pattern any_norm_gradient() { return op("ortbridge.LayerNormGrad") | op("ortbridge.RMSNormGrad"); }

bool absorb_addend(Graph& graph) {
  const Pattern dx = any_norm_gradient().used_once(), addend;
  return rewrite(graph, dx + addend, [&](Builder& b, const Match& m) {
    Node& node = m.node(dx);
    NormGrad grad = *NormGrad::of(node);
    if (grad.addend || grad.seed || m[addend].type() != m[dx].type() ||
        is_made_from(m[addend], node)) {
      return Value();
    }
    grad.addend = m[addend];
    return grad.replace(b, node).dx;
  });
}

bool absorb_dropout(Graph& graph) {
  const Pattern dx = any_norm_gradient(), seed, factors = dropout_factors(seed);
  return rewrite(graph, dx * factors, [&](Builder& b, const Match& m) {
    Node& node = m.node(dx);
    NormGrad grad = *NormGrad::of(node);
    if (grad.seed || m[factors].type() != m[dx].type() || is_made_from(m[seed], node))
      return Value();
    grad.seed = m[seed];
    grad.dropout = m.node(factors).real("p");
    return grad.replace(b, node).dropped;
  });
}

}  // namespace

bool passes::fuse_norm_residual(Graph& graph) {
  const bool sums = absorb_sum(graph);
  const bool addends = absorb_addend(graph);
  return absorb_dropout(graph) || sums || addends;
}

// For SkipSimplifiedLayerNormalization.
bool passes::fuse_sum_into_contrib_norm(Graph& graph) {
  return graph.target().operators == OperatorSet::contrib && absorb_sum(graph);
}

}  // namespace ortbridge
