// torch.while_loop, as ONNX's Loop. Its state comes parted into `state` and `counters`.
#include <limits>

#include "ops/control/region.h"
#include "ops/control/traced_function.h"

namespace ortbridge {
namespace {

constexpr size_t kCondition = 0, kStep = 1;

Values first_state(Builder& b, const Call& call) {
  const Values tensors = call.tensors("state");
  const Shape counters = call.sizes("counters");
  const aten::Graph& step = call.branch(kStep);
  Values state;
  size_t counted = 0;
  while (state.size() < tensors.size() + counters.size()) {
    const bool counts =
        step.values[step.inputs.at(state.size())].kind == aten::Variable::Kind::integer;
    state.push_back(counts ? b.tensor(counters.at(counted++), DType::int64)
                           : tensors.at(state.size() - counted));
  }
  return state;
}

Values joined(Values first, const Values& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Value goes_on(Builder& b, const TracedFunctions& functions, const Values& operands) {
  return b.reshape(b.cast(functions.lower(b, kCondition, operands).at(0), DType::boolean), {});
}

// `operands` are `carried` values of state, and then the captured ones. Gives the last state, and
// then the state after each step if `stacks` has their types.
Values loop(Builder& b, const TracedFunctions& functions, Value starts, const Values& operands,
            int carried, const std::vector<Type>& stacks = {}) {
  const Values all =
      joined({b.tensor(std::numeric_limits<int64_t>::max(), DType::int64), starts}, operands);
  const auto body = build_region(b.target(), types_of(all), [&](Builder& inner, const Values& in) {
    const Values next = functions.lower(inner, kStep, {in.begin() + 2, in.end()});
    unsupported_if(std::ssize(next) != carried, "None in a loop's state");
    const Value again =
        goes_on(inner, functions, joined(next, {in.begin() + 2 + carried, in.end()}));
    return joined(joined({again}, next), stacks.empty() ? Values() : next);
  });
  std::vector<Type> results = types_of({operands.begin(), operands.begin() + carried});
  results.insert(results.end(), stacks.begin(), stacks.end());
  return add_with_regions(b, "Loop", all, results, {body},
                          {{"captured", std::ssize(operands) - carried}});
}

Values while_loop(Builder& b, const Call& call) {
  const Values state = first_state(b, call);
  const TracedFunctions functions(call, 2, state.size());
  const Values operands = joined(state, functions.captured());
  return loop(b, functions, goes_on(b, functions, operands), operands,
              static_cast<int>(state.size()));
}

// What the gradient reads: the state after each step, or the first state if there was no step.
Values while_loop_stacked(Builder& b, const Call& call) {
  unsupported_if(!call.sizes("counters").empty(), "the gradient of a loop with an integer state");
  const Values state = first_state(b, call);
  const auto carried = static_cast<int>(state.size());
  const TracedFunctions functions(call, 2, state.size());
  const Values operands = joined(state, functions.captured());
  const std::vector<Type> stacks = present_results(call);
  const auto steps = stacks.at(0).shape.at(0).linear_symbol();
  unsupported_if(!steps, "a loop of a fixed number of steps");

  const auto some = [&](Builder& inner, const Values& in) {
    const Values all = loop(inner, functions, inner.tensor(1, DType::boolean), in, carried, stacks);
    inner.graph().bind(*steps, inner.onnx("Shape", {all[carried]}, {DType::int64, {1}},
                                          {{"start", 0}, {"end", 1}}));
    return Values(all.begin() + carried, all.end());
  };
  const auto none = [&](Builder& inner, const Values& in) {
    Values once;
    for (int i = 0; i < carried; ++i) once.push_back(inner.unsqueeze(in[i], 0));
    return once;
  };
  return branch(b, goes_on(b, functions, operands), operands, stacks, some, none);
}

const Lowering kWhileLoop({"higher_order.while_loop"}, while_loop);
const Lowering kStacked({"higher_order.while_loop_stack_output"}, while_loop_stacked);

}  // namespace
}  // namespace ortbridge
