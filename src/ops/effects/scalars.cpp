// Numbers taken from tensors, checks on them, and writes to the graph's inputs.
#include "ops/registry.h"

namespace ortbridge {
namespace {

const Lowering kItem({"aten._local_scalar_dense"},
                     [](Builder&, const Call& call) { return Values{call.tensor("self")}; });

Values assertion(Builder& b, const Call& call) {
  const std::string message =
      call.has("assert_msg") ? call.text("assert_msg") : "a tensor that must be nonzero is zero";
  b.check(call.operand("self", DType::boolean), message);
  return {};
}
const Lowering kAssert({"aten._assert_scalar", "aten._assert_async"}, assertion);

// A condition on an exported file's sizes. ONNX has no way to fail but a Reshape that cannot be
// done, and ONNX Runtime's error then quotes the node's name.
Values require_sizes(Builder& b, const Call& call) {
  const Type one{DType::float32, {1}};
  const Value attempt = b.onnx("Reshape", {b.zeros(one), b.sizes({2 - call.size("holds")})}, one,
                               {{"label", call.text("message")}});
  b.graph().mark_effect(*attempt.producer());
  return {};
}
const Lowering kRequire({"ortbridge.require"}, require_sizes);

// Tracing has already checked these, or follows them with an assertion.
const Lowering kHint({"aten._assert_tensor_metadata", "aten.sym_constrain_range",
                      "aten.sym_constrain_range_for_size"},
                     [](Builder&, const Call&) { return Values{}; });

const Lowering kCopy({"aten.copy.default"},
                     [](Builder&, const Call& call) { return Values{call.tensor("src")}; });

// AOTAutograd leaves one of these at the end of a graph for each input that changes.
Values copy_into(Builder& b, const Call& call) {
  unsupported_if(!b.target().has_our_kernels(), "a target without our kernels");
  const Value target = call.tensor("self");
  const Value values = b.expand(b.cast(call.tensor("src"), target.dtype()), target.shape());
  if (target.numel() == 0) return {target};
  return {b.in_place("CopyInto", {target, values})};
}
const Lowering kCopyInto({"aten.copy_.default"}, copy_into);

}  // namespace
}  // namespace ortbridge
