// Moves the frozen 1x1 convolutions before and after a depthwise one into it. The largest tensors
// of an inverted residual block then never leave the cache.
#include <algorithm>

#include "ir/window.h"
#include "ops/image/convolution.h"
#include "ops/image/windows.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"
#include "schema/depthwise.h"

namespace ortbridge {
namespace {

// The kernel multiplies one row of the image at a time, and reads all the weights for each.
constexpr int64_t kLeastRowPixels = 24;
constexpr int64_t kMostWeights = 1 << 16;
constexpr int64_t kMostDepth = 512;

bool is_packed(const Node* node) {
  return node != nullptr && node->is("ortbridge.Conv") && node->has("packed_channels") &&
         !node->has("format") && node->input(conv::kInput).rank() == 4 &&
         node->input(conv::kInput).dtype() == DType::float32;
}

bool is_packed_depthwise(const Node* node) {
  if (!is_packed(node) || node->integer("transposed", 0) != 0) return false;
  const int64_t groups = node->integer("group");
  return is_depthwise(groups, node->integer("packed_channels") / groups,
                      node->input(conv::kWeight).size(4).value());
}

bool is_small_product(const Node* node) {
  if (!is_packed(node) || !conv::is_one_by_one(*node) || node->input(conv::kInputScale))
    return false;
  const Value weight = node->input(conv::kWeight);
  const Size& row = node->input(conv::kInput).size(3);
  return weight.size(4).value() <= kMostDepth && weight.numel().value() <= kMostWeights &&
         (!row.is_constant() || row.value() >= kLeastRowPixels);
}

// Whether the input of `second` is the result of `first` as it stands, and nothing else reads that.
bool is_only_reader(Builder& b, const Node& first, const Node& second) {
  const Value image = channels_last(b, second.input(conv::kInput));
  const Window window = window_of(image);
  // The result of an epilogue is a matrix. Only a 1x1 convolution is asked about with one.
  Shape shape = first.output().shape();
  if (first.has("epilogue")) {
    shape = channels_last(b, first.input(conv::kInput)).shape();
    shape.back() = first.integer("packed_channels");
  }
  return first.outputs.size() == 1 && image.shape() == shape && window.buffer == first.output() &&
         window.is_whole() && readers_of(first.output()).size() == 1;
}

void copy_attribute(const Node& from, AttributeName name, Attributes& to, AttributeName new_name) {
  if (from.has(name)) to[new_name] = from.attribute(name);
}

Values fuse_expansion(Builder& b, Node& node) {
  const Node* first = node.input(conv::kInput).base().producer();
  if (!is_packed_depthwise(&node) || node.input(conv::kExpansionWeight) ||
      !is_small_product(first) || first->inputs.size() > conv::kEpilogueInputs ||
      first->input(conv::kResidual) || first->input(conv::kGate) ||
      !is_only_reader(b, *first, node)) {
    return {};
  }
  Values inputs = node.inputs;
  inputs.resize(std::max<size_t>(inputs.size(), conv::kEpilogueInputs));
  inputs[conv::kInput] = first->input(conv::kInput);
  inputs[conv::kExpansionWeight] = first->input(conv::kWeight);
  inputs[conv::kExpansionBias] = first->input(conv::kBias);
  Attributes attributes = node.attributes;
  copy_attribute(*first, "low", attributes, "widening_low");
  copy_attribute(*first, "high", attributes, "widening_high");
  copy_attribute(*first, "epilogue", attributes, "widening_epilogue");
  return b.fused("Conv", inputs, node.output_types(), attributes);
}

Values fuse_projection(Builder& b, Node& node) {
  const Node* first = node.input(conv::kInput).base().producer();
  if (!is_small_product(&node) || node.has("epilogue") || node.input(conv::kGate) ||
      !is_packed_depthwise(first) || first->has("epilogue") || first->input(conv::kResidual) ||
      first->input(conv::kGate) || first->input(conv::kProjectionWeight) ||
      !is_only_reader(b, *first, node)) {
    return {};
  }
  Values inputs = first->inputs;
  inputs.resize(conv::kEpilogueInputs);
  inputs[conv::kResidual] = node.input(conv::kResidual);
  inputs[conv::kProjectionWeight] = node.input(conv::kWeight);
  inputs[conv::kProjectionBias] = node.input(conv::kBias);
  Attributes attributes = first->attributes;
  attributes["narrowing_channels"] = node.integer("packed_channels");
  copy_attribute(node, "low", attributes, "narrowing_low");
  copy_attribute(node, "high", attributes, "narrowing_high");
  return b.fused("Conv", inputs, node.output_types(), attributes);
}

}  // namespace

bool passes::fuse_expansion(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Conv", ortbridge::fuse_expansion);
}

bool passes::fuse_projection(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Conv", ortbridge::fuse_projection);
}

}  // namespace ortbridge
