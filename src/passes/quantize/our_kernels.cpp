// A quantized layer for our kernels: the same node, with a weight that PackWeight has quantized.
#include "ops/image/convolution.h"
#include "ops/image/windows.h"
#include "ops/linear/matmul.h"
#include "passes/quantize/layer.h"

namespace ortbridge::quantization {
namespace {

// Later passes give the kernels the bfloat16 operands as they are.
Value in_bfloat16(Builder& b, const Layer& layer) {
  const auto rounded = [&](Value x) { return b.widen(b.cast(x, DType::bfloat16)); };
  const Node& node = *layer.node;
  const bool rounds_both = b.target().features.bfloat16_matmuls;
  Values inputs = node.inputs;
  if (layer.kind == Layer::Kind::linear) {
    return apply_linear(b, layer, [&](Value rows, Value addend) {
      return matmul(b, rounds_both ? rounded(rows) : rows, rounded(matrix_of(b, layer)), addend,
                    node.real("alpha", 1));
    });
  }
  if (layer.kind == Layer::Kind::embedding) {
    inputs[0] = b.cast(inputs[0], DType::bfloat16);
    return b.fused("GatherSlices", inputs, {{DType::bfloat16, node.output().shape()}},
                   node.attributes)[0];
  }
  for (const int i : {conv::kInput, conv::kWeight}) inputs[i] = rounded(inputs[i]);
  return b.rebuild(node, inputs)[0];
}

Value convolution(Builder& b, const Layer& layer) {
  Values inputs = layer.node->inputs;
  const Value taps = in_whole_groups(b, channels_last(b, inputs[conv::kWeight]), -1);
  const Value columns = b.reshape(taps, {layer.columns, floor_div(taps.numel(), layer.columns)});
  // Filters of one tap suffer most from the mean of their input, which the kernel then takes out.
  const bool is_refined = layer.format == "int8" && columns.size(1) == taps.size(-1);
  const std::string format = is_refined ? "refined_int8" : layer.format;
  const Value panels = packed_weight(b, b.swap_axes(columns, 0, 1), format);
  Shape shape = taps.shape();
  shape.front() = panels.size(0);
  shape.back() = floor_div(shape.back(), kGroupDepth);
  shape.push_back(panels.size(2));
  inputs[conv::kWeight] = b.reshape(panels, shape);
  Attributes attributes = layer.node->attributes;
  attributes.insert({{"format", format}, {"packed_channels", layer.columns}});
  return b.fused("Conv", inputs, layer.node->output_types(), attributes)[0];
}

}  // namespace

Value with_our_kernels(Builder& b, const Layer& layer) {
  if (layer.format == "bfloat16") return in_bfloat16(b, layer);
  if (layer.kind == Layer::Kind::convolution) return convolution(b, layer);
  const Node& node = *layer.node;
  const Value panels = packed_weight(b, matrix_of(b, layer), layer.format);
  Attributes attributes{{"format", layer.format}, {"packed_columns", layer.columns}};
  if (layer.kind == Layer::Kind::embedding) {
    attributes.insert({{"depth", layer.depth}, {"wrap", node.integer("wrap", 0)}});
    return b.fused("GatherPacked", {panels, node.input(1)},
                   {{DType::float32, node.output().shape()}}, attributes)[0];
  }
  attributes.insert(node.attributes);
  return apply_linear(b, layer, [&](Value rows, Value addend) {
    return b.fused("Gemm", {rows, panels, addend},
                   {{DType::float32, {rows.size(0), layer.columns}}}, attributes)[0];
  });
}

}  // namespace ortbridge::quantization
