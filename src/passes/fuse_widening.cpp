// Moves a frozen 1x1 convolution into the depthwise one that reads it. Its result, the largest
// tensor of an inverted residual block, then never leaves the cache.
#include "lowering/image/convolution.h"
#include "passes/pass.h"
#include "passes/pattern.h"
#include "types/depthwise.h"

namespace ortbridge {
namespace {

// The kernel multiplies one row of the image at a time, and reads all the weights for each.
constexpr int64_t kLeastRowPixels = 24;
constexpr int64_t kMostWeights = 1 << 16;
constexpr int64_t kMostDepth = 512;

bool is_plain(const Node& node) {
  return node.has("packed_channels") && node.integer("transposed", 0) == 0 &&
         node.output().rank() == 4 && !node.input(conv::kWideningWeight);
}

bool is_widening(const Node& node) {
  if (!is_plain(node)) return false;
  const Value weight = node.input(conv::kWeight);
  const Size& row = node.output().size(2);
  return node.integer("group") == 1 && weight.size(2) == 1 && weight.size(3) == 1 &&
         node.integers("strides") == Integers{1, 1} && node.integers("pads") == Integers(4, 0) &&
         !node.input(conv::kResidual) && !node.input(conv::kGate) &&
         weight.dtype() == DType::float32 && weight.size(4).value() <= kMostDepth &&
         weight.numel().value() <= kMostWeights &&
         (!row.is_constant() || row.value() >= kLeastRowPixels);
}

Values fuse_widening(Builder& b, Node& node) {
  if (!is_plain(node)) return {};
  const int64_t groups = node.integer("group");
  const Node* turned = node.input(conv::kInput).made_by("view.transpose");
  const Node* first = turned != nullptr ? turned->input(0).made_by("ortbridge.Conv") : nullptr;
  if (first == nullptr || first->output().only_user() != turned ||
      turned->output().only_user() != &node || turned->integers("perm") != Integers{0, 3, 1, 2} ||
      !is_widening(*first) ||
      !is_depthwise(groups, node.integer("packed_channels") / groups,
                    node.input(conv::kWeight).size(4).value())) {
    return {};
  }
  Values inputs = node.inputs;
  inputs.resize(conv::kWideningBias + 1);
  inputs[conv::kInput] = first->input(conv::kInput);
  inputs[conv::kWideningWeight] = first->input(conv::kWeight);
  inputs[conv::kWideningBias] = first->input(conv::kBias);
  Attributes attributes = node.attributes;
  for (const std::string limit : {"low", "high"}) {
    if (first->has(limit)) attributes["widening_" + limit] = first->attributes.at(limit);
  }
  return b.fused("Conv", inputs, node.output_types(), attributes);
}

const Pass kFuseWidening(
    "fuse_widening", Stage::native,
    [](Graph& graph) { return rewrite_nodes(graph, "ortbridge.Conv", fuse_widening); }, 20);

}  // namespace
}  // namespace ortbridge
