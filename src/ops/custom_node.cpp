// An ONNX node that a user's lowering asks for: see python/ortbridge/lowerings.py.
#include "ops/registry.h"

namespace ortbridge {
namespace {

Values onnx_node(Builder& b, const Call& call) {
  unsupported_if(b.target().has_cuda_kernels(), "an ONNX node on a GPU");
  const std::string& type = call.text("type");
  std::vector<Type> types;
  for (size_t i = 0; i < call.result_count(); ++i) types.push_back(call.result(i));
  const Attributes attributes{{"type", type}, {"attributes", call.text("attributes")}};
  Values results = b.graph().add("Custom", call.tensors("inputs"), types, attributes).outputs;
  // Our kernels read a result by the shape that was declared for it.
  for (Value result : results) {
    if (result.rank() == 0) continue;
    const Value found = b.onnx("Shape", {result}, {DType::int64, {result.rank()}});
    b.check(b.eq(found, b.sizes(result.shape())),
            "the ONNX node " + type + " gave another shape than the operator declares");
  }
  return results;
}

const Lowering kOnnxNode({"ortbridge.onnx_node"}, onnx_node);

}  // namespace
}  // namespace ortbridge
