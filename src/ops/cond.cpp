// torch.cond. Its operands come parted into `tensors` and `integers`.
#include <algorithm>

#include "ops/branch.h"
#include "ops/lower.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

using Kind = aten::Variable::Kind;

std::vector<int> inputs_of(const aten::Graph& graph, Kind kind) {
  std::vector<int> found = graph.inputs;
  std::erase_if(found, [&](int id) { return graph.values[id].kind != kind; });
  return found;
}

// A branch takes its sizes from the symbols that it was traced with, and not from its operands.
void require_traced_operands(const aten::Graph& side, const Call& call) {
  const auto type = [&](int id) { return side.values[id].type; };
  const auto integer = [&](int id) { return side.values[id].integer; };
  unsupported_if(
      !std::ranges::equal(inputs_of(side, Kind::tensor), call.tensors("tensors"), {}, type,
                          &Value::type) ||
          !std::ranges::equal(inputs_of(side, Kind::integer), call.sizes("integers"), {}, integer),
      "a branch that was traced for other sizes");
}

bool reads(const aten::Graph& side, size_t place) {
  const int id = inputs_of(side, Kind::tensor)[place];
  const auto takes = [&](const aten::Node& node) {
    return std::ranges::count(tensor_arguments(node), id) != 0;
  };
  return std::ranges::count(side.outputs, id) != 0 || std::ranges::any_of(side.nodes, takes);
}

// `places` says which of the side's tensors the operands are.
Values lower_side(Builder& b, const aten::Graph& side, const std::vector<size_t>& places,
                  const Values& operands) {
  Values values(side.values.size());
  const std::vector<int> tensors = inputs_of(side, Kind::tensor);
  for (size_t i = 0; i < places.size(); ++i) values[tensors[places[i]]] = operands[i];
  const Lowerer lowerer(side);
  for (int node = 0; node < side.nodes.size(); ++node) lowerer.lower(b, node, values);
  Values results;
  for (const int id : side.outputs) {
    if (id < 0) continue;
    const aten::Variable& result = side.values[id];
    results.push_back(result.kind == Kind::integer ? b.tensor(result.integer, DType::int64)
                                                   : values[id]);
  }
  return results;
}

Values cond(Builder& b, const Call& call) {
  const aten::Graph &yes = call.branch(0), &no = call.branch(1);
  require_traced_operands(yes, call);
  require_traced_operands(no, call);
  // An operand that is a view has to be copied, so those that no side reads are left out.
  const Values given = call.tensors("tensors");
  std::vector<size_t> places;
  Values operands;
  for (size_t place = 0; place < given.size(); ++place) {
    if (!reads(yes, place) && !reads(no, place)) continue;
    places.push_back(place);
    operands.push_back(given[place]);
  }

  std::vector<Type> types;
  for (size_t i = 0; i < call.result_count(); ++i) {
    for (const aten::Graph* side : {&yes, &no}) {
      unsupported_if((side->outputs.at(i) >= 0) != call.has_result(i), "None in one branch");
    }
    if (!call.has_result(i)) continue;
    const bool is_integer = call.traced_result(i).kind == Kind::integer;
    types.push_back(is_integer ? Type{DType::int64, {}} : call.result(i));
  }
  const auto lowering_of = [&](const aten::Graph& side) -> Branch {
    return [&](Builder& inner, const Values& in) { return lower_side(inner, side, places, in); };
  };
  Values results = branch(b, call.operand("pred", DType::boolean), operands, types,
                          lowering_of(yes), lowering_of(no));
  for (int i = 0; i < call.result_count(); ++i) {
    if (!call.has_result(i)) results.insert(results.begin() + i, Value());
  }
  return results;
}

const Lowering kCond({"higher_order.cond"}, cond);

}  // namespace
}  // namespace ortbridge
