// Moves a frozen 1x1 convolution into the depthwise one that reads it. Its result, the largest
// tensor of an inverted residual block, then never leaves the cache.
#include <algorithm>

#include "ir/window.h"
#include "lowering/image/convolution.h"
#include "lowering/image/windows.h"
#include "passes/pass.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"
#include "types/depthwise.h"

namespace ortbridge {
namespace {

// The kernel multiplies one row of the image at a time, and reads all the weights for each.
constexpr int64_t kLeastRowPixels = 24;
constexpr int64_t kMostWeights = 1 << 16;
constexpr int64_t kMostDepth = 512;

bool is_plain(const Node& node) {
  return node.is("ortbridge.Conv") && node.has("packed_channels") &&
         node.integer("transposed", 0) == 0 && node.input(conv::kInput).rank() == 4 &&
         node.input(conv::kInput).dtype() == DType::float32 && !node.input(conv::kWideningWeight);
}

bool is_widening(const Node& node) {
  if (!is_plain(node) || node.outputs.size() != 1 || node.inputs.size() > conv::kEpilogueInputs)
    return false;
  const Value weight = node.input(conv::kWeight);
  const Size& row = node.input(conv::kInput).size(3);
  return node.integer("group") == 1 && weight.size(2) == 1 && weight.size(3) == 1 &&
         node.integers("strides") == Integers{1, 1} && node.integers("pads") == Integers(4, 0) &&
         !node.input(conv::kResidual) && !node.input(conv::kGate) &&
         weight.size(4).value() <= kMostDepth && weight.numel().value() <= kMostWeights &&
         (!row.is_constant() || row.value() >= kLeastRowPixels);
}

// Whether `image` is the result of `first` as it stands, and nothing else reads that.
bool is_only_use(Builder& b, const Node& first, Value image) {
  Shape shape = first.input(conv::kInput).shape();
  shape[1] = first.integer("packed_channels");
  const Window window = window_of(channels_last(b, image));
  return image.shape() == shape && window.buffer == first.output() && window.is_whole() &&
         readers_of(first.output()).size() == 1;
}

Values fuse_widening(Builder& b, Node& node) {
  if (!is_plain(node)) return {};
  const int64_t groups = node.integer("group");
  const Node* first = node.input(conv::kInput).base().producer();
  if (first == nullptr || !is_widening(*first) ||
      !is_only_use(b, *first, node.input(conv::kInput)) ||
      !is_depthwise(groups, node.integer("packed_channels") / groups,
                    node.input(conv::kWeight).size(4).value())) {
    return {};
  }
  Values inputs = node.inputs;
  inputs.resize(std::max<size_t>(inputs.size(), conv::kEpilogueInputs));
  inputs[conv::kInput] = first->input(conv::kInput);
  inputs[conv::kWideningWeight] = first->input(conv::kWeight);
  inputs[conv::kWideningBias] = first->input(conv::kBias);
  Attributes attributes = node.attributes;
  for (const std::string name : {"low", "high", "epilogue"}) {
    if (first->has(name)) attributes["widening_" + name] = first->attributes.at(name);
  }
  return b.fused("Conv", inputs, node.output_types(), attributes);
}

const Pass kFuseWidening(
    "fuse_widening", Stage::pointwise,
    [](Graph& graph) { return rewrite_nodes(graph, "ortbridge.Conv", fuse_widening); }, 60);

}  // namespace
}  // namespace ortbridge
