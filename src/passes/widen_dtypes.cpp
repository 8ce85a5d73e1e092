#include "passes/widen_dtypes.h"

#include <algorithm>

#include "passes/pattern.h"

namespace ortbridge {
namespace {

bool takes_any_dtype(const Node& node) {
  static constexpr std::string_view kMovers[] = {
      "Cast",      "Concat",    "Constant", "Gather", "GatherElements",
      "GatherND",  "Identity",  "Reshape",  "Shape",  "Slice",
      "Transpose", "And",       "Or",       "Xor",    "Not",
      "NonZero",   "Compress",  "Loop",     "If",     "Split",
      "Squeeze",   "Unsqueeze", "Size"};
  return node.op.find('.') != std::string::npos || std::ranges::count(kMovers, node.op) != 0;
}

DType wider(DType dtype) {
  return size_of(dtype) >= 4 ? dtype : is_half(dtype) ? DType::float32 : DType::int32;
}

Values widen(Builder& b, Node& node) {
  if (takes_any_dtype(node) || node.inputs.empty()) return {};
  const size_t first = node.is("Where") ? 1 : 0;
  const DType dtype = node.input(first).dtype();
  if (wider(dtype) == dtype) return {};
  const auto cast = [&](Value x, DType to) {
    return b.onnx("Cast", {x}, {to, x.shape()}, {{"to", static_cast<int>(to)}});
  };
  Values inputs = node.inputs;
  for (size_t i = first; i < inputs.size(); ++i) {
    if (inputs[i] && inputs[i].dtype() == dtype) inputs[i] = cast(inputs[i], wider(dtype));
  }
  const bool compares = node.is("Equal") || node.op.starts_with("Less") ||
                        node.op.starts_with("Greater") || node.op.starts_with("Is");
  std::vector<Type> types = node.output_types();
  for (Type& type : types) {
    if (type.dtype == dtype && !compares) type.dtype = wider(dtype);
  }
  Values outputs = b.graph().add(node.op, inputs, types, node.attributes).outputs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].dtype() != node.output(i).dtype()) outputs[i] = cast(outputs[i], dtype);
  }
  return outputs;
}

}  // namespace

void widen_dtypes(Graph& graph) { rewrite_nodes(graph, "", widen); }

}  // namespace ortbridge
