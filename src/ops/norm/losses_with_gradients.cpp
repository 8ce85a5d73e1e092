// Losses whose kernel gives the gradient too. They have no definition: python/ortbridge/ops/ calls
// them only where our kernels for the CPU run.
#include "ops/definition.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

std::vector<Type> all_results(const Call& call) {
  std::vector<Type> types;
  for (size_t i = 0; i < call.result_count(); ++i) types.push_back(call.result(i));
  return types;
}

Values linear_cross_entropy(Builder& b, const Call& call) {
  const Values operands{call.tensor("x"), call.tensor("weight"), call.tensor("bias"),
                        call.tensor("target")};
  return b.fused("LinearCrossEntropy", operands, all_results(call),
                 {{"ignore_index", call.integer("ignore_index")},
                  {"x_grad", int64_t{call.flag("x_grad")}},
                  {"weight_grad", int64_t{call.flag("weight_grad")}},
                  {"bias_grad", int64_t{call.flag("bias_grad")}}});
}

Values ctc_loss(Builder& b, const Call& call) {
  const auto integers = [&](std::string_view name) {
    return b.cast(call.tensor(name), DType::int64);
  };
  const Values operands{call.tensor("log_probs"), integers("targets"), integers("input_lengths"),
                        integers("target_lengths")};
  return b.fused("CtcLoss", operands, all_results(call), {{"blank", call.integer("blank")}});
}

const Define kLinearCrossEntropyDefinition("LinearCrossEntropy", {});
const Define kCtcLossDefinition("CtcLoss", {});
const Lowering kLinearCrossEntropy({"ortbridge.linear_cross_entropy"}, linear_cross_entropy);
const Lowering kCtcLoss({"ortbridge.ctc_loss"}, ctc_loss);

}  // namespace
}  // namespace ortbridge
