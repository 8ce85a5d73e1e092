// A quantized Gemm that alone reads another's result has that one quantize it, while it is in the
// cache. The wide middle of an MLP is then never stored as float32.
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"
#include "schema/weight_layouts.h"

namespace ortbridge {
namespace {

bool quantizes(const Node* node) {
  return node != nullptr && node->is("ortbridge.Gemm") && node->has("format") &&
         weight_layout(node->text("format"))->source == DType::float32;
}

Values with_quantized_rows(Builder& b, const Node& reader) {
  const Value rows = reader.input(0);
  const Node* producer = rows.base().producer();
  if (!quantizes(&reader) || !quantizes(producer) || producer->outputs.size() != 1 ||
      rows.dtype() != DType::float32 || !same_elements(rows, producer->output()) ||
      readers_of(producer->output()).size() != 1) {
    return {};
  }
  const int64_t depth = rows.size(1).value();
  Attributes attributes = producer->attributes;
  attributes["quantized_output"] = 1;
  const Type type{DType::int32,
                  {rows.size(0), ceil_div(Size(depth), kGroupDepth) * kRowGroupWords}};
  Values inputs = reader.inputs;
  b.graph().set_position(producer->position);
  inputs[0] = b.fused("Gemm", producer->inputs, {type}, attributes)[0];
  attributes = reader.attributes;
  attributes["quantized_depth"] = depth;
  b.graph().set_position(reader.position);
  return b.fused("Gemm", inputs, reader.output_types(), attributes);
}

}  // namespace

bool passes::quantize_in_producer(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Gemm", with_quantized_rows);
}

}  // namespace ortbridge
