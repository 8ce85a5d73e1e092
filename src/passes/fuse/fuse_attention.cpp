// Finds softmax(q @ k^T, scaled and masked) @ v written out by hand, where nothing else reads the
// scores or the weights.
#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/attention/attention.h"
#include "passes/fuse/factor.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

// The operand of a reshape that regroups only the leading axes, or else x.
Value before_regrouping(Value x) {
  const Node* reshape = x.made_by("view.reshape");
  if (reshape == nullptr || !x.only_user()) return x;
  const Value source = reshape->input(0);
  const bool same_matrices = source.rank() >= 2 && x.rank() >= 2 && source.size(-1) == x.size(-1) &&
                             source.size(-2) == x.size(-2);
  return same_matrices ? source : x;
}

// What stands between the first product and the softmax.
struct Scoring {
  // `addend` times `factor` is added to scores of `shape`. With `fill`, it is instead a condition,
  // and scores become the fill where it equals `hides`.
  struct Mask {
    Value addend;
    Shape shape;
    double factor;
    std::optional<double> fill;
    bool hides;
  };

  const Node* product = nullptr;
  double scale = 1;
  std::vector<Mask> masks;
  // The shape of the scores where the model has batch and heads apart.
  Shape shape;
};

std::optional<Scoring> trace(Value scores, Scoring found) {
  constexpr size_t kMostMasks = 4;
  for (const Value seen : {scores, before_regrouping(scores)}) {
    if (seen.rank() == 4) found.shape = seen.shape();
  }
  scores = before_regrouping(scores);
  const Node* node = scores.producer();
  if (node == nullptr || !scores.only_user() || found.masks.size() > kMostMasks)
    return std::nullopt;
  if (node->is("ortbridge.Gemm")) {
    if (node->input(2)) found.masks.push_back({node->input(2), scores.shape(), found.scale});
    found.product = node;
    found.scale *= node->real("alpha", 1);
    return found;
  }
  if (const std::optional<Scaled> scaled = split_factor(scores)) {
    found.scale *= scaled->factor;
    return trace(scaled->value, found);
  }
  const bool adds = node->is("pointwise.add");
  for (int side = 0; side < 2 && (adds || node->is("pointwise.where")); ++side) {
    const Value inner = node->input(adds ? side : 1 + side);
    const Value other = node->input(adds ? 1 - side : 2 - side);
    if (inner.shape() != scores.shape()) continue;
    if (!adds && !(other.scalar().value_or(0) * found.scale <= -1e9)) continue;
    Scoring further = found;
    further.masks.push_back({adds ? other : node->input(0), scores.shape(), found.scale,
                             adds ? std::nullopt : other.scalar(), side == 1});
    if (auto traced = trace(inner, further)) return traced;
  }
  return std::nullopt;
}

// A fill wipes a score out. An addend does that only if it is so large that the score is rounded
// away, and making it so would change which of several masks weighs most.
bool masks_can_be_added(const Scoring& scoring) {
  return scoring.masks.size() == 1 || std::ranges::all_of(scoring.masks, [](const auto& mask) {
           return mask.fill.value_or(-HUGE_VAL) <= -1e30;
         });
}

Value joint_mask(Builder& b, const Scoring& scoring) {
  const bool alone = scoring.masks.size() == 1;
  Value joint;
  // In the program's order, since a fill also wipes out the masks before it.
  for (auto mask = scoring.masks.rbegin(); mask != scoring.masks.rend(); ++mask) {
    Value term = mask->fill ? mask->addend : mask->addend * mask->factor;
    const bool is_flags = mask->fill && alone && std::isinf(*mask->fill);
    if (is_flags && mask->hides) term = ~term;
    if (term.rank() > 2 && mask->shape != scoring.shape)
      term = b.reshape(b.expand(term, mask->shape), scoring.shape);
    if (is_flags) return term;
    if (!mask->fill) {
      joint = joint ? joint + term : term;
      continue;
    }
    const double fill = alone ? std::numeric_limits<float>::lowest() : *mask->fill * mask->factor;
    const Operand rest = joint ? Operand(joint) : Operand(0.0);
    joint = mask->hides ? b.where(term, fill, rest) : b.where(term, rest, fill);
  }
  return joint;
}

// A stack of matrices with the leading axes of the scores.
Value by_heads(Builder& b, Value operand, const Node& product, const Shape& scores) {
  Shape whole = product.output().shape();
  whole.end()[-2] = operand.size(-2);
  whole.back() = operand.size(-1);
  return b.reshape(b.expand(operand, whole),
                   {scores[0], scores[1], operand.size(-2), operand.size(-1)});
}

Values as_attention(Builder& b, const Node& summing) {
  if (summing.input(2) || summing.has("alpha") || summing.output().dtype() != DType::float32)
    return {};
  const Value weights = before_regrouping(summing.input(0));
  const Node* softmax = weights.made_by("ortbridge.Softmax");
  if (softmax == nullptr || !weights.only_user() || weights.rank() < 2) return {};
  const Shape& result = summing.output().shape();
  const Size stacked = product(Shape(result.begin(), result.end() - 2));
  if (stacked * weights.size(-2) * weights.size(-1) != weights.numel()) return {};
  const std::optional<Scoring> scoring =
      trace(softmax->input(0), {.shape = {stacked, 1, weights.size(-2), weights.size(-1)}});
  if (!scoring || !masks_can_be_added(*scoring)) return {};

  const Node& first = *scoring->product;
  const Value output =
      attention(b,
                {.query = by_heads(b, first.input(0), first, scoring->shape),
                 .key = b.swap_axes(by_heads(b, first.input(1), first, scoring->shape), 2, 3),
                 .value = by_heads(b, summing.input(1), summing, scoring->shape),
                 .mask = joint_mask(b, *scoring)},
                {{"scale", scoring->scale}, {"safe", softmax->integer("safe", 0)}});
  return {b.reshape(output, result)};
}

}  // namespace

bool passes::fuse_attention(Graph& graph) {
  return graph.target().has_cpu_kernels() && rewrite_nodes(graph, "ortbridge.Gemm", as_attention);
}

}  // namespace ortbridge
