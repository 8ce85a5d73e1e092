// Packs a convolution's frozen weight by a node of its own, which then runs only once.
#include "ops/image/convolution.h"
#include "ops/image/windows.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "schema/depthwise.h"
#include "schema/panel.h"

namespace ortbridge {
namespace {

Values pack_filter(Builder& b, Node& node) {
  const Value weight = node.input(conv::kWeight);
  if (node.has("packed_channels") || !weight.frozen() || !is_constant(weight.shape()) ||
      weight.numel() == 0) {
    return {};
  }
  const int64_t groups = node.integer("group");
  int64_t columns = weight.size(0).value() / groups;
  int64_t depth = weight.size(1).value();
  if (node.has("transposed")) std::swap(columns, depth);
  const bool depthwise = is_depthwise(groups, columns, depth);
  Shape shape = image_sizes(weight);
  shape.insert(shape.begin(), {depthwise ? 1 : groups,
                               ceil_div(depthwise ? groups * columns : columns, kPanelWidth)});
  const int64_t per_element = weight.dtype() == DType::bfloat16 ? 2 : 1;
  shape.insert(shape.end(), {ceil_div(depth, per_element), kPanelWidth * per_element});

  Values inputs = node.inputs;
  Attributes attributes = Sliding::of(node).attributes();
  attributes.insert({{"group", groups}, {"transposed", node.integer("transposed", 0)}});
  inputs[conv::kWeight] = b.fused("PackFilter", {weight}, {{weight.dtype(), shape}}, attributes)[0];
  attributes = node.attributes;
  attributes["packed_channels"] = groups * columns;
  return b.fused("Conv", inputs, node.output_types(), attributes);
}

}  // namespace

bool passes::pack_filters(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Conv", pack_filter);
}

}  // namespace ortbridge
