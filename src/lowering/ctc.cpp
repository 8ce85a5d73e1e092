// The CTC loss. Its kernels have no definition in standard ONNX.
#include "lowering/registry.h"

namespace ortbridge {
namespace {

Values operands(Builder& b, const Call& call) {
  const auto lengths = [&](const char* name) {
    return call.is_tensor(name) ? b.cast(call.tensor(name), DType::int64)
                                : b.sizes(call.sizes(name));
  };
  unsupported_if(is_half(call.tensor("log_probs").dtype()), "16-bit floats");
  return {call.tensor("log_probs"), b.cast(call.tensor("targets"), DType::int64),
          lengths("input_lengths"), lengths("target_lengths")};
}

const Lowering kLoss({"aten._ctc_loss"}, [](Builder& b, const Call& call) {
  return b.fused("CtcLoss", operands(b, call), {call.result(0), call.result(1)},
                 {{"blank", call.integer("blank")}});
});

const Lowering kGradient({"aten._ctc_loss_backward"}, [](Builder& b, const Call& call) -> Values {
  const Value slopes = b.fused("CtcLossGrad", operands(b, call), {call.result()},
                               {{"blank", call.integer("blank")}})[0];
  const Value gradient = slopes * b.unsqueeze(call.tensor("grad"), -1);
  if (!call.flag("zero_infinity")) return {gradient};
  const Value loss = b.unsqueeze(call.tensor("neg_log_likelihood"), -1);
  return {b.where(b.eq(loss, std::numeric_limits<double>::infinity()), 0, gradient)};
});

}  // namespace
}  // namespace ortbridge
