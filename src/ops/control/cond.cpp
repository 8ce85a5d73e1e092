// torch.cond, as ONNX's If.
#include "ops/control/region.h"
#include "ops/control/traced_function.h"

namespace ortbridge {
namespace {

Values cond(Builder& b, const Call& call) {
  const TracedFunctions sides(call, 2, 0);
  for (size_t i = 0; i < call.result_count(); ++i) {
    for (const size_t side : {0, 1}) {
      unsupported_if((call.branch(side).outputs.at(i) >= 0) != call.has_result(i),
                     "None in one branch");
    }
  }
  const auto lowering_of = [&](size_t side) -> RegionBody {
    return [&, side](Builder& inner, const Values& in) { return sides.lower(inner, side, in); };
  };
  return with_absent_results(call, branch(b, call.operand("pred", DType::boolean), sides.captured(),
                                          present_results(call), lowering_of(0), lowering_of(1)));
}

const Lowering kCond({"higher_order.cond"}, cond);

}  // namespace
}  // namespace ortbridge
