// A product of int8 matrices that is then read as float32, as a model has it that was quantized
// elsewhere, runs on the integer kernels.
#include "ops/linear/matmul.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

Values in_integers(Builder& b, const Node& cast) {
  const ViewChain chain(cast.input(0));
  const Node* gemm = chain.base().made_by("ortbridge.Gemm");
  if (gemm == nullptr || cast.input(0).dtype() != DType::int32 || gemm->input(2) ||
      gemm->has("alpha") || gemm->output().rank() != 2 ||
      widened(cast.output().dtype()) != DType::float32) {
    return {};
  }
  const Node* left = gemm->input(0).made_by("pointwise.cast");
  const Node* right = gemm->input(1).made_by("pointwise.cast");
  if (left == nullptr || right == nullptr || left->input(0).dtype() != DType::int8 ||
      right->input(0).dtype() != DType::int8 || !is_constant(right->output().shape())) {
    return {};
  }
  // Past this depth eager's int32 may wrap.
  if (right->output().size(0).value() >= 1 << 17) return {};
  const std::string format = "exact_int8";
  b.graph().set_position(gemm->position);
  const Value product =
      b.fused("Gemm", {left->input(0), packed_weight(b, right->input(0), format)},
              {{DType::float32, gemm->output().shape()}},
              {{"format", format}, {"packed_columns", right->output().size(1).value()}})[0];
  return {b.cast(chain.apply(b, product), cast.output().dtype())};
}

// On a processor with VNNI, torchao adds 128 to the left operand, and takes its share out again.
bool drop_offsets(Graph& graph) {
  const auto cast_to = [](DType dtype, const Pattern& x) {
    return op("pointwise.cast", {x}).where([dtype](Value y) { return y.dtype() == dtype; });
  };
  const Pattern levels = Pattern().where([](Value x) { return x.dtype() == DType::int8; });
  const Pattern left = cast_to(DType::int32, levels), right;
  const Pattern shifted = cast_to(DType::int32, cast_to(DType::uint8, left + 128));
  const Pattern product = op("ortbridge.Gemm", {shifted, right});
  const Pattern sums = op("ortbridge.Reduce", {right});
  const Pattern exact = op("pointwise.sub", {product, cast_to(DType::int32, sums) * 128});
  return rewrite(graph, exact, [&](Builder& b, const Match& m) {
    const Node &gemm = m.node(product), &sum = m.node(sums);
    if (gemm.has("alpha") || gemm.output().rank() != 2 || sum.text("kind") != "sum" ||
        sum.integers("axes") != Integers{0} || m[right].rank() != 2) {
      return Value();
    }
    Values operands = gemm.inputs;
    operands[0] = m[left];
    return b.rebuild(gemm, operands)[0];
  });
}

}  // namespace

bool passes::fuse_int8_matmul(Graph& graph) {
  const bool had_offsets = drop_offsets(graph);
  return (graph.target().has_cpu_kernels() &&
          rewrite_nodes(graph, "pointwise.cast", in_integers)) ||
         had_offsets;
}

}  // namespace ortbridge
