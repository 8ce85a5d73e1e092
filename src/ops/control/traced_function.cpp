#include "ops/control/traced_function.h"

#include <algorithm>

#include "ops/lower.h"

namespace ortbridge {
namespace {

using Kind = aten::Variable::Kind;

std::vector<int> inputs_of(const aten::Graph& graph, size_t first, Kind kind) {
  std::vector<int> found(graph.inputs.begin() + static_cast<int>(first), graph.inputs.end());
  std::erase_if(found, [&](int id) { return graph.values[id].kind != kind; });
  return found;
}

// A function takes its sizes from the symbols that it was traced with, and not from its operands.
void require_traced_operands(const aten::Graph& function, size_t own, const Call& call) {
  const auto type = [&](int id) { return function.values[id].type; };
  const auto integer = [&](int id) { return function.values[id].integer; };
  unsupported_if(function.inputs.size() < own ||
                     !std::ranges::equal(inputs_of(function, own, Kind::tensor),
                                         call.tensors("tensors"), {}, type, &Value::type) ||
                     !std::ranges::equal(inputs_of(function, own, Kind::integer),
                                         call.sizes("integers"), {}, integer),
                 "a branch that was traced for other sizes");
}

bool reads(const aten::Graph& function, int id) {
  const auto takes = [&](const aten::Node& node) {
    return std::ranges::count(tensor_arguments(node), id) != 0;
  };
  return std::ranges::count(function.outputs, id) != 0 ||
         std::ranges::any_of(function.nodes, takes);
}

}  // namespace

TracedFunctions::TracedFunctions(const Call& call, size_t count, size_t own)
    : call_(call), own_(own) {
  const Values given = call.tensors("tensors");
  std::vector<bool> is_read(given.size());
  for (size_t i = 0; i < count; ++i) {
    const aten::Graph& function = call.branch(i);
    require_traced_operands(function, own, call);
    const std::vector<int> tensors = inputs_of(function, own, Kind::tensor);
    for (size_t place = 0; place < given.size(); ++place) {
      if (reads(function, tensors[place])) is_read[place] = true;
    }
  }
  for (size_t place = 0; place < given.size(); ++place) {
    if (!is_read[place]) continue;
    places_.push_back(place);
    captured_.push_back(given[place]);
  }
}

Values TracedFunctions::lower(Builder& b, size_t function, const Values& operands) const {
  const aten::Graph& source = call_.branch(function);
  Values values(source.values.size());
  for (size_t i = 0; i < own_; ++i) {
    const aten::Variable& input = source.values[source.inputs[i]];
    if (input.kind == Kind::tensor) {
      unsupported_if(input.type != operands[i].type(), "a loop whose state changes its shape");
      values[source.inputs[i]] = operands[i];
      continue;
    }
    const auto symbol = input.integer.linear_symbol();
    unsupported_if(!symbol || b.graph().binding(*symbol), "a counter that was traced as fixed");
    b.graph().bind(*symbol, b.onnx("Identity", {b.reshape(operands[i], {1})}, {DType::int64, {1}}));
  }
  const std::vector<int> tensors = inputs_of(source, own_, Kind::tensor);
  for (size_t i = 0; i < places_.size(); ++i) values[tensors[places_[i]]] = operands[own_ + i];

  // A loop's first condition is lowered beside the loop, and takes its place among the effects.
  const Lowerer lowerer(
      source, &b == &call_.builder() ? std::optional(b.graph().position()) : std::nullopt);
  for (int node = 0; node < source.nodes.size(); ++node) lowerer.lower(b, node, values);
  Values results;
  for (const int id : source.outputs) {
    if (id < 0) continue;
    const aten::Variable& result = source.values[id];
    results.push_back(result.kind == Kind::integer ? b.tensor(result.integer, DType::int64)
                                                   : values[id]);
  }
  return results;
}

std::vector<Type> present_results(const Call& call) {
  std::vector<Type> types;
  for (size_t i = 0; i < call.result_count(); ++i) {
    if (!call.has_result(i)) continue;
    const bool is_integer = call.traced_result(i).kind == Kind::integer;
    types.push_back(is_integer ? Type{DType::int64, {}} : call.result(i));
  }
  return types;
}

Values with_absent_results(const Call& call, Values results) {
  for (int i = 0; i < call.result_count(); ++i) {
    if (!call.has_result(i)) results.insert(results.begin() + i, Value());
  }
  return results;
}

}  // namespace ortbridge
