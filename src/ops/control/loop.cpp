#include "ops/control/loop.h"

#include <algorithm>

#include "ops/definition.h"

namespace ortbridge {

Values repeat(Builder& b, const Size& count, const Values& state, const LoopStep& step) {
  const auto region = std::make_shared<Region>(Target{Device::cpu, OperatorSet::standard});
  Graph& body = region->graph;
  Builder inner(body);
  // The body reads its symbols from shapes, so each size of the state is a symbol of its own there.
  Shape outer_sizes;
  Shape inner_sizes;
  const auto translate = [](Shape shape, const Shape& from, const Shape& to) {
    for (Size& size : shape) {
      if (!size.is_constant()) size = to.at(std::ranges::find(from, size) - from.begin());
    }
    return shape;
  };
  const Value index = body.add_input("loop_index", {DType::int64, {}});
  body.add_output(body.add_input("loop_goes_on", {DType::boolean, {}}));
  Values inputs;
  for (Value value : state) {
    for (const Size& size : value.shape()) {
      if (size.is_constant() || std::ranges::count(outer_sizes, size) != 0) continue;
      outer_sizes.push_back(size);
      inner_sizes.push_back(Size::symbol("loop_size_" + std::to_string(inner_sizes.size())));
    }
    const Shape shape = translate(value.shape(), outer_sizes, inner_sizes);
    inputs.push_back(
        body.add_input("loop_state_" + std::to_string(inputs.size()), {value.dtype(), shape}));
  }

  std::vector<Type> types;
  for (Value result : step(inner, index, inputs)) {
    body.add_output(result);
    Shape shape = translate(result.shape(), inner_sizes, outer_sizes);
    if (types.size() >= state.size()) shape.insert(shape.begin(), count);
    types.push_back({result.dtype(), shape});
  }
  // What the body cannot do must show in a trial of the lowering.
  expand_definitions(body);

  Values operands{b.tensor(count, DType::int64), b.tensor(1, DType::boolean)};
  operands.insert(operands.end(), state.begin(), state.end());
  Node& loop = b.graph().add("Loop", operands, types);
  loop.regions = {region};
  return loop.outputs;
}

}  // namespace ortbridge
