// Finds GELU where a model spells it out, as GPT-2 does, so that it is one ONNX operator.
#include <numbers>

#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

using std::numbers::inv_sqrtpi;
using std::numbers::sqrt2;

bool fuse(Graph& graph, const Pattern& x, const Pattern& curve, Primitive gelu) {
  const Pattern gate = (1.0 + curve.used_once()).used_once();
  return rewrite(graph, (0.5 * x) * gate | 0.5 * (x * gate) | x * (0.5 * gate),
                 [&](Builder& b, const Match& m) {
                   return m[x].dtype() == DType::float32 ? b.primitive(gelu, {m[x]}) : Value();
                 });
}

}  // namespace

bool passes::fuse_gelu(Graph& graph) {
  const Pattern x;
  const Pattern cubic = x + 0.044715 * (x * x * x);
  const Pattern by_tanh = op("pointwise.tanh", {(sqrt2 * inv_sqrtpi) * cubic});
  const Pattern by_erf = op("pointwise.erf", {x / sqrt2 | x * (1 / sqrt2)});
  const bool changed = fuse(graph, x, by_tanh, Primitive::gelu_tanh);
  return fuse(graph, x, by_erf, Primitive::gelu) || changed;
}

}  // namespace ortbridge
