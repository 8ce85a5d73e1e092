// Moves the work around a convolution into it: zero padding or a squeeze-and-excitation gate before
// it, and a scale, a shift, a residual, a clamp and ReLU's gradient after it. Batch normalization
// in inference is such a scale and shift.
#include <cmath>

#include "ops/image/convolution.h"
#include "ops/image/windows.h"
#include "passes/passes.h"
#include "passes/pattern.h"

namespace ortbridge {
namespace {

using conv::kBias;
using conv::kInput;
using conv::kResidual;
using conv::kWeight;

// An elementwise node that is the only reader of a convolution, perhaps through a transposition.
struct Follower {
  Node* node = nullptr;
  // Its other operand, broadcast to the convolution's rank and with the channels last.
  Value other;
  // From the convolution's order of axes to the node's.
  Integers perm;
  // Those of a gate, as attributes.
  Attributes limits;
};

// The gradient of a clamp: where(gate <= low | gate >= high, 0, value). ReLU's has no `high`.
void read_gate(Follower& follower, Value value) {
  const Pattern gate;
  const Pattern low = any_number();
  const Pattern high = any_number();
  const Pattern below = op("pointwise.le", {gate, low});
  const Pattern outside = op("pointwise.bit_or", {below, op("pointwise.le", {high, gate})});
  const auto found = match(op("pointwise.where", {below | outside, 0.0}), follower.node->output());
  if (!found || follower.node->input(2) != value || (*found)[gate].type() != value.type()) return;
  follower.other = (*found)[gate];
  follower.limits["gate_low"] = found->number(low);
  if ((*found)[high]) follower.limits["gate_high"] = found->number(high);
}

std::optional<Follower> follower_of(Builder& b, const Node& convolution) {
  Value value = convolution.output();
  Integers perm;
  for (int d = 0; d < value.rank(); ++d) perm.push_back(d);
  if (const Node* turned = value.only_user(); turned != nullptr && turned->is("view.transpose")) {
    perm = turned->integers("perm");
    value = turned->output();
  }
  Follower follower{value.only_user(), {}, perm};
  const Node* node = follower.node;
  if (node == nullptr || !node->is_primitive()) return {};
  if (node->output().type() != value.type()) return {};
  if (node->inputs.size() == 2) follower.other = node->input(node->input(0) == value ? 1 : 0);
  read_gate(follower, value);
  if (!follower.other) return {};
  Shape shape = follower.other.shape();
  shape.insert(shape.begin(), value.rank() - shape.size(), 1);
  follower.other = b.transpose(b.reshape(follower.other, shape), inverse_permutation(perm));
  return follower;
}

// A convolution's operands and attributes, as they are being changed.
struct Draft {
  Values inputs;
  Attributes attributes;
};

using Absorb = bool (*)(Builder&, const Node&, const Follower&, Draft&);

bool absorb_followers(Graph& graph, Absorb absorb) {
  bool changed = false;
  // Last first: of two convolutions that are added, the later takes the sum.
  const std::vector<Node*> nodes = graph.nodes();
  for (auto at = nodes.rbegin(); at != nodes.rend(); ++at) {
    Builder b(graph);
    for (const Node* node = *at; node->is("ortbridge.Conv") && !node->removed;) {
      const int first_new = graph.node_count();
      const auto follower = follower_of(b, *node);
      Draft draft{node->inputs, node->attributes};
      graph.set_position(follower ? follower->node->position : node->position);
      const bool absorbed = follower && absorb(b, *node, *follower, draft);
      if (absorbed) {
        node = b.fused("Conv", draft.inputs, node->output_types(), draft.attributes)[0].producer();
        graph.replace(follower->node->output(), b.transpose(node->output(), follower->perm));
        changed = true;
      }
      graph.remove_unused_since(first_new);
      if (!absorbed) break;
    }
  }
  return changed;
}

// The weight with each output channel multiplied by its factor.
Value scaled_weight(Builder& b, const Node& node, Value factors) {
  const Value weight = node.input(kWeight);
  Shape column(weight.rank(), 1);
  if (!node.has("transposed")) {
    column[0] = factors.size(0);
    return weight * b.reshape(factors, column);
  }
  const int64_t groups = node.integer("group");
  const Size depth = floor_div(weight.size(0), groups);
  const Value repeated =
      b.expand(b.reshape(factors, {groups, 1, weight.size(1)}), {groups, depth, weight.size(1)});
  std::copy_n(weight.shape().begin(), 2, column.begin());
  return weight * b.reshape(repeated, column);
}

bool absorb_affine(Builder& b, const Node& node, const Follower& next, Draft& draft) {
  if (!conv::is_linear(node) || next.other.numel() != next.other.size(-1)) return false;
  const Value values = b.expand(b.flatten(next.other), {node.output().size(-1)});
  Value& bias = draft.inputs[kBias];
  if (next.node->is("pointwise.add")) {
    bias = bias ? bias + values : values;
    return true;
  }
  // Scaling live weights would cost a copy of them in every call.
  if (!next.node->is("pointwise.mul") || !values.frozen() || !node.input(kWeight).frozen())
    return false;
  draft.inputs[kWeight] = scaled_weight(b, node, values);
  if (bias) bias = bias * values;
  return true;
}

bool absorb_epilogue(Builder& b, const Node& node, const Follower& next, Draft& draft) {
  if (node.input(conv::kGate)) return false;
  const bool gates = next.node->is("pointwise.where");
  if (gates || (next.node->is("pointwise.add") && conv::is_linear(node))) {
    if (next.other.shape() != node.output().shape()) return false;
    if (gates) draft.inputs.resize(conv::kGate + 1);
    draft.attributes.insert(next.limits);
    Value& operand = draft.inputs[gates ? conv::kGate : kResidual];
    operand = channels_first(b, next.other);
    // The kernel would copy an operand of another order.
    return is_channels_last(operand);
  }
  const std::optional<double> limit = next.other.scalar();
  const RealName name = next.node->is("pointwise.max") ? RealName("low") : RealName("high");
  if (!(next.node->is("pointwise.max") || next.node->is("pointwise.min")) || !limit ||
      std::isnan(*limit) || node.has(name) || node.has("high")) {
    return false;
  }
  draft.attributes[name] = *limit;
  return true;
}

// Concatenated zeros become the own padding of a convolution, or of its weight's gradient.
Values absorb_padding(Builder& b, Node& node) {
  if (node.has("transposed")) return {};
  Draft draft{node.inputs, node.attributes};
  Integers pads = node.integers("pads");
  const Node* widening = node.input(kInput).made_by("pointwise.cast");
  const Value padded = widening != nullptr ? widening->input(0) : node.input(kInput);
  Value x = padded;
  while (const Node* joined = x.made_by("ortbridge.Concat")) {
    const int axis = static_cast<int>(joined->integer("axis"));
    const auto is_padding = [&](Value v) {
      return v.scalar() == 0.0 && v.size(axis).is_constant();
    };
    const Values& parts = joined->inputs;
    const size_t before = is_padding(parts.front()) ? 1 : 0;
    const size_t after = is_padding(parts.back()) ? 1 : 0;
    if (axis < 2 || parts.size() != 1 + before + after) break;
    if (before != 0) pads[axis - 2] += parts.front().size(axis).value();
    if (after != 0) pads[pads.size() / 2 + axis - 2] += parts.back().size(axis).value();
    x = parts[before];
  }
  if (x == padded) return {};
  draft.inputs[kInput] = b.cast(x, node.input(kInput).dtype());
  draft.attributes["pads"] = pads;
  return b.graph().add(node.op, draft.inputs, node.output_types(), draft.attributes).outputs;
}

// The gradient of such padding cuts a transposed convolution's result, which may as well be
// smaller.
Values absorb_cut(Builder& b, Node& cut) {
  const Node* turned = cut.input(0).made_by("view.transpose");
  const Node* node = turned != nullptr ? turned->input(0).made_by("ortbridge.Conv") : nullptr;
  const int64_t axis = cut.integer("axis");
  const Size start = cut.sizes("start")[0];
  if (node == nullptr || !node->has("transposed") || !conv::is_linear(*node) || axis < 2 ||
      cut.integer("step") != 1 || !start.is_constant() || !node->output().only_user() ||
      !cut.input(0).only_user() || turned->integers("perm")[axis] != axis - 1) {
    return {};
  }
  const Shape& shape = cut.output().shape();
  const Size end = cut.input(0).size(axis) - shape[axis] - start;
  if (!end.is_constant()) return {};
  Draft draft{node->inputs, node->attributes};
  Integers pads = node->integers("pads");
  pads[axis - 2] += start.value();
  pads[pads.size() / 2 + axis - 2] += end.value();
  draft.attributes["pads"] = pads;
  draft.inputs[conv::kSizes] = b.sizes(image_sizes(cut.output()));
  Type type = node->output().type();
  type.shape[axis - 1] = shape[axis];
  return {b.transpose(b.fused("Conv", draft.inputs, {type}, draft.attributes)[0],
                      turned->integers("perm"))};
}

// An image that is stored anyway, times a factor for each sample and channel.
Values absorb_input_scale(Builder& b, Node& node) {
  const Value scaled = node.input(kInput);
  const Node* product = scaled.made_by("pointwise.mul");
  if (product == nullptr || scaled.only_user() != &node || !conv::is_one_by_one(node) ||
      node.input(conv::kInputScale)) {
    return {};
  }
  Shape pixel(scaled.rank(), 1);
  std::copy_n(scaled.shape().begin(), 2, pixel.begin());
  const int first = product->input(0).shape() == pixel ? 1 : 0;
  const Value image = product->input(first), scale = product->input(1 - first);
  if (scale.shape() != pixel || image.shape() != scaled.shape() || !is_channels_last(image) ||
      (image.producer() && image.producer()->is_primitive() && image.only_user())) {
    return {};
  }
  Values inputs = node.inputs;
  inputs.resize(conv::kInputScale + 1);
  inputs[kInput] = image;
  inputs[conv::kInputScale] = scale;
  return b.fused("Conv", inputs, node.output_types(), node.attributes);
}

}  // namespace

bool passes::absorb_convolution_padding(Graph& graph) {
  bool changed = rewrite_nodes(graph, "ortbridge.Conv", absorb_padding);
  if (graph.target().has_cpu_kernels()) changed |= rewrite_nodes(graph, "view.slice", absorb_cut);
  return rewrite_nodes(graph, "ortbridge.ConvWeightGrad", absorb_padding) || changed;
}

bool passes::fold_convolution_affine(Graph& graph) {
  return absorb_followers(graph, absorb_affine);
}

bool passes::fuse_convolution_epilogue(Graph& graph) {
  return absorb_followers(graph, absorb_epilogue);
}

bool passes::absorb_convolution_input_scale(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Conv", absorb_input_scale);
}

}  // namespace ortbridge
