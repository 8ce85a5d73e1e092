// The one registry of what can be lowered, and how:
//
//   Values softplus(Builder& b, const Call& call) { ... }
//   const Lowering kSoftplus({"aten.softplus"}, softplus);
//
// A lowering that cannot serve a call throws Unsupported, and PyTorch runs that call.
#pragma once

#include <functional>

#include "ir/aten.h"
#include "ir/builder.h"

namespace ortbridge {

// One call of an ATen operator. Arguments are found by their names in the schema, with defaults
// filled in. An accessor throws Unsupported if the argument is of another kind, such as a symbolic
// size where it wants a constant.
class Call {
 public:
  // `values` has the lowered value of each tensor of `graph` that the node reads.
  Call(Builder& builder, const aten::Graph& graph, const aten::Node& node, const Values& values);

  const Builder& builder() const { return builder_; }
  // Such as "aten.add.Tensor".
  const std::string& op() const { return node_.op; }
  // Whether the operator is `name`, or an overload of it.
  bool is(std::string_view name) const;
  // The name of the schema's argument at `index`.
  const std::string& name_at(size_t index) const { return node_.arguments.at(index).first; }
  // False for None, and for a name that this overload lacks.
  bool has(std::string_view name) const;
  bool is_tensor(std::string_view name) const;

  // Null for None.
  Value tensor(std::string_view name) const;
  // An element is null for None.
  Values tensors(std::string_view name) const;
  // A tensor or a number, constant or not.
  Operand operand(std::string_view name) const;
  Value operand(std::string_view name, DType dtype) const;
  bool flag(std::string_view name) const;
  int64_t integer(std::string_view name) const;
  double real(std::string_view name) const;
  Size size(std::string_view name) const;
  // These give an empty list for None, and a list of one for a lone number.
  Shape sizes(std::string_view name) const;
  Integers integers(std::string_view name) const;
  std::vector<double> reals(std::string_view name) const;
  // An axis of a tensor of `rank`, not negative.
  int axis(std::string_view name, int rank) const { return normal_axis(integer(name), rank); }
  const std::string& text(std::string_view name) const;
  DType dtype(std::string_view name) const;
  DType default_float() const { return graph_.default_float; }
  // A tensor argument as eager PyTorch lays it out.
  const aten::Variable& traced(std::string_view name) const;
  const aten::Graph& branch(size_t index) const { return *node_.branches.at(index); }

  size_t result_count() const { return node_.results.size(); }
  // False for a result that is None, such as a gradient that `output_mask` leaves out.
  bool has_result(size_t index) const { return node_.results.at(index) >= 0; }
  // What eager PyTorch gives. A size that depends on the data is a new symbol: give the value that
  // type, and the symbol is read from it.
  const Type& result(size_t index = 0) const { return traced_result(index).type; }
  const aten::Variable& traced_result(size_t index = 0) const;

 private:
  const aten::Argument* find(std::string_view name) const;
  const aten::Argument& argument(std::string_view name) const;
  std::vector<aten::Argument> list(std::string_view name) const;

  Builder& builder_;
  const aten::Graph& graph_;
  const aten::Node& node_;
  const Values& values_;
};

// Gives one value for each result, null where the result is None. Each is then cast and broadcast
// to the result's type. It is not called when all results are empty, unless it has an effect.
using Lower = std::function<Values(Builder&, const Call&)>;

struct Lowering {
  // A name with no overload, such as "aten.add", stands for all overloads that are not listed.
  Lowering(std::initializer_list<const char*> ops, const Lower& lower);
};

// Null if there is none.
const Lower* find_lowering(std::string_view op);
std::vector<std::string> lowered_operators();

}  // namespace ortbridge
