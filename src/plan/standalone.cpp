#include "plan/standalone.h"

#include "ir/builder.h"
#include "plan/pipeline.h"
#include "plan/schedule.h"

namespace ortbridge::plan {
namespace {

// The symbol of `size`, which is linear in it, given that the size comes to `number`.
Value solve(Builder& b, const Size& size, Value number) {
  if (const int64_t shift = size.constant_part(); shift != 0) {
    number = b.onnx("Sub", {number, b.integers({shift})}, number.type());
  }
  const int64_t scale = size.terms()[0].coefficient;
  return scale == 1 ? number : b.onnx("Div", {number, b.integers({scale})}, number.type());
}

Value read_symbol(Graph& graph, const std::vector<IntegerInput>& integers,
                  const std::string& symbol) {
  Builder b(graph);
  for (Value input : graph.inputs()) {
    for (int axis = 0; axis < input.rank(); ++axis) {
      if (input.size(axis).linear_symbol() == symbol) {
        return solve(b, input.size(axis), measured_size(input, axis));
      }
    }
  }
  for (const auto& [size, value] : integers) {
    if (size.linear_symbol() == symbol) {
      return solve(b, size, b.onnx("Reshape", {value, b.integers({1})}, {DType::int64, {1}}));
    }
  }
  throw Unsupported("the size " + symbol + ", which no input gives");
}

}  // namespace

Value measured_size(Value x, int axis) {
  return Builder(x.graph()).onnx("Shape", {x}, {DType::int64, {1}},
                                 {{"start", axis}, {"end", axis + 1}});
}

std::vector<Node*> finish_standalone(Graph& graph, const std::vector<std::string>& names,
                                     const std::vector<IntegerInput>& integers,
                                     const Settings& settings) {
  Builder b(graph);
  for (size_t i = 0; i < names.size(); ++i) {
    const Value output = graph.outputs()[i];
    graph.set_output(i, b.onnx("Identity", {output}, output.type()));
  }
  finish(
      graph, [&](const std::string& symbol) { return read_symbol(graph, integers, symbol); },
      settings);
  // The copy is needed only of an input, a constant or an earlier output.
  for (size_t i = 0; i < names.size(); ++i) {
    const Value source = graph.outputs()[i].producer()->input(0);
    if (source.name().empty() && source.producer() != nullptr && !source.made_by("Constant")) {
      graph.set_output(i, source);
    }
    graph.set_name(graph.outputs()[i], names[i]);
  }
  std::vector<Node*> order = schedule(graph);
  enforce(graph, order);
  return order;
}

}  // namespace ortbridge::plan
