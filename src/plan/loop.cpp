// A loop's body is a graph of its own, which goes through all stages as soon as it is built.
#include "ops/loop.h"

#include <algorithm>

#include "onnx/writer.h"
#include "plan/pipeline.h"
#include "plan/standalone.h"

namespace ortbridge {

Values repeat(Builder& b, const Size& count, const Values& state, const LoopStep& step) {
  Graph body(Dialect::standard);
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
      inner_sizes.push_back(Size::symbol("loop(" + size.text() + ")"));
    }
    const Shape shape = translate(value.shape(), outer_sizes, inner_sizes);
    inputs.push_back(
        body.add_input("loop_state_" + std::to_string(inputs.size()), {value.dtype(), shape}));
  }

  std::vector<Type> types;
  std::vector<std::string> names{"loop_goes_further"};
  for (Value result : step(inner, index, inputs)) {
    body.add_output(result);
    names.push_back("loop_result_" + std::to_string(types.size()));
    Shape shape = translate(result.shape(), inner_sizes, outer_sizes);
    if (types.size() >= state.size()) shape.insert(shape.begin(), count);
    types.push_back({result.dtype(), shape});
  }
  plan::optimize_whole(body, true);
  plan::optimize_part(body, true);
  const std::vector<Node*> order = plan::finish_standalone(body, names);
  // ONNX forbids a name that the outer graph has too.
  for (const Node* node : order) {
    for (Value value : node->outputs) {
      if (value.name().empty()) body.set_name(value, "loop_" + std::to_string(value.id()));
    }
  }

  Values operands{b.tensor(count, DType::int64), b.tensor(1, DType::boolean)};
  operands.insert(operands.end(), state.begin(), state.end());
  return b.graph().add("Loop", operands, types, {{"body", onnx::write_graph(body, order)}}).outputs;
}

}  // namespace ortbridge
