// PyTorch's scan and map, as ONNX's Scan. A map is a scan with no `state`. Each step gets the state
// and one slice of each of `sequences`.
#include "ops/control/region.h"
#include "ops/control/traced_function.h"

namespace ortbridge {
namespace {

Values scan(Builder& b, const Call& call) {
  Values operands = call.tensors("state");
  const Values sequences = call.tensors("sequences");
  unsupported_if(sequences.empty() || sequences[0].size(0) == 0, "nothing to step through");
  std::vector<Type> inputs = types_of(operands);
  for (size_t i = 0; i < operands.size(); ++i) {
    unsupported_if(!call.has_result(i), "None in a loop's state");
  }
  for (Value sequence : sequences) {
    operands.push_back(sequence);
    inputs.push_back(sequence.type());
    inputs.back().shape.erase(inputs.back().shape.begin());
  }
  const TracedFunctions step(call, 1, operands.size());
  for (Value value : step.captured()) {
    operands.push_back(value);
    inputs.push_back(value.type());
  }
  const auto body = build_region(b.target(), inputs, [&](Builder& inner, const Values& in) {
    return step.lower(inner, 0, in);
  });
  const Attributes attributes{{"num_scan_inputs", std::ssize(sequences)},
                              {"captured", std::ssize(step.captured())}};
  return with_absent_results(
      call, add_with_regions(b, "Scan", operands, present_results(call), {body}, attributes));
}

const Lowering kScan({"higher_order.scan", "higher_order.map_impl"}, scan);

}  // namespace
}  // namespace ortbridge
