// The fused operators LayerNorm and RMSNorm and their gradients, with their definitions.
// Dropout enters these nodes only after definitions have been expanded, so none has to express it.
#include "ops/definition.h"
#include "ops/norm/norm.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

Values without_nulls(Values values) {
  std::erase(values, Value());
  return values;
}

// The node's outputs, spread over the places that are `filled`.
Values spread(const Node& node, std::initializer_list<bool> filled) {
  Values places;
  size_t next = 0;
  for (const bool is_filled : filled) places.push_back(is_filled ? node.output(next++) : Value());
  return places;
}

Type statistic_of(Value x) {
  Type type = x.type();
  type.shape.back() = 1;
  return type;
}

Value weight_or_ones(Builder& b, const Norm& norm) {
  return norm.weight ? norm.weight : b.full({norm.x.size(-1)}, 1, norm.x.dtype());
}

bool is_read(Value value) { return value && !value.users().empty(); }

void hand_over(const Values& before, const Values& after) {
  for (size_t i = 0; i < before.size(); ++i) {
    if (is_read(before[i])) before[i].graph().replace(before[i], after[i]);
  }
}

Values norm_in_onnx(Builder& b, const Node& node) {
  const Norm norm = *Norm::of(node);
  const Norm::Results old = Norm::results_of(node);
  Value x = norm.residual ? norm.x + norm.residual : norm.x;
  const Value sum = old.sum ? x : Value();
  const Value centre = norm.centered ? mean(b, x, {-1}, true) : Value();
  // LayerNormalization subtracts the squared mean from the mean square, which cancels unless the
  // mean is small.
  if (centre) x = x - centre;
  Value y, rstd;
  // Some providers, such as OpenVINO, refuse that operator's other outputs.
  const bool is_whole = !is_read(old.rstd) || b.target().operators == OperatorSet::contrib;
  if (centre && x.dtype() == DType::float32 && is_whole) {
    std::vector<Type> types{x.type()};
    if (is_read(old.rstd)) types.resize(3, statistic_of(x));
    const Values inputs = without_nulls({x, weight_or_ones(b, norm), norm.bias});
    const Node& whole =
        b.graph().add("LayerNormalization", inputs, types, {{"epsilon", norm.epsilon}});
    y = whole.output();
    rstd = types.size() > 1 ? whole.output(2) : b.zeros(statistic_of(x));
  } else {
    // In this form ONNX Runtime's optimizer makes one operator of it.
    const Value squares = b.onnx("Pow", {x, b.tensor(2, x.dtype())}, x.type());
    const Value deviation = b.sqrt(mean(b, squares, {-1}, true) + norm.epsilon);
    y = norm.weight ? x / deviation * norm.weight : x / deviation;
    if (norm.bias) y = y + norm.bias;
    rstd = 1 / deviation;
  }
  return Norm::Results{y, old.mean ? centre : Value(), old.rstd ? rstd : Value(), sum}.present();
}

// SkipLayerNormalization has no such use: it cancels where the mean is large.
Values rms_norm_in_contrib(Builder& b, const Node& node) {
  const Norm norm = *Norm::of(node);
  const Norm::Results old = Norm::results_of(node);
  const Value x = norm.x;
  if (!norm.residual || norm.bias || is_read(old.rstd) || x.dtype() != DType::float32 ||
      x.rank() < 2 || x.rank() > 3) {
    return {};
  }
  std::vector<Type> types{x.type()};
  if (old.sum) types = {x.type(), statistic_of(x), statistic_of(x), x.type()};
  const Node& whole = b.graph().add("com.microsoft.SkipSimplifiedLayerNormalization",
                                    {x, norm.residual, weight_or_ones(b, norm)}, types,
                                    {{"epsilon", norm.epsilon}});
  return Norm::Results{whole.output(),
                       {},
                       old.rstd ? b.zeros(old.rstd.type()) : Value(),
                       old.sum ? whole.output(3) : Value()}
      .present();
}

Values norm_grad_in_onnx(Builder& b, const Node& node) {
  const NormGrad grad = *NormGrad::of(node);
  Integers rows = all_axes(grad.x);
  rows.pop_back();
  const Value normal = (grad.mean ? grad.x - grad.mean : grad.x) * grad.rstd;
  const Value g = grad.weight ? grad.dy * grad.weight : grad.dy;
  Value dx = grad.mean ? g - mean(b, g, {-1}, true) : g;
  dx = (dx - normal * mean(b, g * normal, {-1}, true)) * grad.rstd;
  if (grad.addend) dx = dx + grad.addend;
  return NormGrad::Results{dx, grad.weight_grad ? sum(b, grad.dy * normal, rows) : Value(),
                           grad.bias_grad ? sum(b, grad.dy, rows) : Value()}
      .present();
}

const Define kLayerNorm("LayerNorm", {.standard = norm_in_onnx});
const Define kRMSNorm("RMSNorm", {.standard = norm_in_onnx, .contrib = rms_norm_in_contrib});
const Define kLayerNormGrad("LayerNormGrad", {.standard = norm_grad_in_onnx});
const Define kRMSNormGrad("RMSNormGrad", {.standard = norm_grad_in_onnx});

}  // namespace

Values Norm::Results::present() const { return without_nulls({y, mean, rstd, sum}); }

std::optional<Norm> Norm::of(const Node& node) {
  const bool centered = node.is("ortbridge.LayerNorm");
  if (!centered && !node.is("ortbridge.RMSNorm")) return std::nullopt;
  return Norm{centered,      node.real("epsilon"), node.input(0), node.input(1),
              node.input(2), node.input(3),        node.input(4), node.real("dropout")};
}

Norm::Results Norm::results_of(const Node& node) {
  const bool statistics = node.integer("statistics") != 0;
  const Values at = spread(node, {true, statistics && node.is("ortbridge.LayerNorm"), statistics,
                                  node.integer("sum") != 0});
  return {at[0], at[1], at[2], at[3]};
}

Norm::Results Norm::build(Builder& b, bool with_statistics, bool with_sum) const {
  std::vector<Type> types{x.type()};
  if (with_statistics) types.resize(centered ? 3 : 2, statistic_of(x));
  if (with_sum) types.push_back(x.type());
  const Values outputs = b.fused(centered ? FusedName("LayerNorm") : FusedName("RMSNorm"),
                                 {x, weight, bias, residual, seed}, types,
                                 {{"epsilon", epsilon},
                                  {"dropout", dropout},
                                  {"statistics", int64_t{with_statistics}},
                                  {"sum", int64_t{with_sum}}});
  return results_of(*outputs[0].producer());
}

Norm::Results Norm::replace(Builder& b, const Node& old, bool with_sum) const {
  const Results before = results_of(old);
  const Results after =
      build(b, is_read(before.mean) || is_read(before.rstd), with_sum || is_read(before.sum));
  hand_over({before.y, before.mean, before.rstd, before.sum},
            {after.y, after.mean, after.rstd, after.sum});
  return after;
}

NormGrad::Results NormGrad::replace(Builder& b, const Node& old) const {
  const Results before = results_of(old), after = build(b);
  hand_over({before.dx, before.dweight, before.dbias, before.dropped},
            {after.dx, after.dweight, after.dbias, after.dropped});
  return after;
}

Values NormGrad::Results::present() const { return without_nulls({dx, dweight, dbias, dropped}); }

std::optional<NormGrad> NormGrad::of(const Node& node) {
  if (!node.is("ortbridge.LayerNormGrad") && !node.is("ortbridge.RMSNormGrad")) return std::nullopt;
  return NormGrad{node.input(0),
                  node.input(1),
                  node.input(2),
                  node.input(3),
                  node.input(4),
                  node.input(5),
                  node.input(6),
                  node.real("dropout"),
                  node.integer("weight_grad") != 0,
                  node.integer("bias_grad") != 0};
}

NormGrad::Results NormGrad::results_of(const Node& node) {
  const NormGrad grad = *of(node);
  const Values at =
      spread(node, {true, grad.weight_grad, grad.bias_grad, static_cast<bool>(grad.seed)});
  return {at[0], at[1], at[2], at[3]};
}

NormGrad::Results NormGrad::build(Builder& b) const {
  std::vector<Type> types{x.type()};
  types.resize(1 + weight_grad + bias_grad, {x.dtype(), {x.size(-1)}});
  if (seed) types.push_back(x.type());
  const Values outputs = b.fused(mean ? FusedName("LayerNormGrad") : FusedName("RMSNormGrad"),
                                 {dy, x, mean, rstd, weight, addend, seed}, types,
                                 {{"dropout", dropout},
                                  {"weight_grad", int64_t{weight_grad}},
                                  {"bias_grad", int64_t{bias_grad}}});
  return results_of(*outputs[0].producer());
}

}  // namespace ortbridge
