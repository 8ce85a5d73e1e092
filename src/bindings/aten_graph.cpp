// The ATen graph, which Python fills.
#include <nanobind/operators.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "ir/aten.h"
#include "ops/registry.h"

namespace ortbridge::bindings {
namespace {

using namespace nb::literals;

aten::Argument argument_of(nb::handle object) {
  if (object.is_none()) return {};
  if (nb::isinstance<nb::bool_>(object)) return {object.is(Py_True)};
  if (nb::isinstance<nb::int_>(object)) return {Size(nb::cast<int64_t>(object))};
  if (nb::isinstance<nb::float_>(object)) return {nb::cast<double>(object)};
  if (nb::isinstance<nb::str>(object)) return {nb::cast<std::string>(object)};
  if (nb::isinstance<aten::ValueId>(object)) return {nb::cast<aten::ValueId>(object)};
  if (nb::isinstance<Size>(object)) return {nb::cast<Size>(object)};
  if (nb::isinstance<DType>(object)) return {nb::cast<DType>(object)};
  if (nb::isinstance<nb::bytes>(object)) {
    const auto bytes = nb::borrow<nb::bytes>(object);
    return {std::string(bytes.c_str(), bytes.size())};
  }
  std::vector<aten::Argument> items;
  for (const nb::handle item : object) items.push_back(argument_of(item));
  return {items};
}

int add_value(aten::Graph& graph, aten::Variable value) {
  graph.values.push_back(std::move(value));
  return static_cast<int>(graph.values.size()) - 1;
}

void bind_size(nb::module_& m) {
  nb::class_<Size>(m, "Size")
      .def(nb::init_implicit<int64_t>(), "value"_a)
      .def_static("symbol", &Size::symbol, "name"_a, "lowest"_a = Size::kUnbounded)
      .def("symbols",
           [](const Size& self) {
             std::vector<std::string> names;
             self.collect_symbols(names);
             return names;
           })
      .def("__add__", [](const Size& a, const Size& b) { return a + b; })
      .def("__sub__", [](const Size& a, const Size& b) { return a - b; })
      .def("__mul__", [](const Size& a, const Size& b) { return a * b; })
      .def("__floordiv__", [](const Size& a, const Size& b) { return floor_div(a, b); })
      .def("__mod__", [](const Size& a, const Size& b) { return mod(a, b); })
      .def("max", [](const Size& a, const Size& b) { return max(a, b); })
      .def("min", [](const Size& a, const Size& b) { return min(a, b); })
      .def("less", [](const Size& a, const Size& b) { return less(a, b); })
      .def("__repr__", &Size::text);
}

}  // namespace

void bind_aten_graph(nb::module_& m) {
  using Kind = aten::Variable::Kind;
  bind_size(m);
  auto dtypes = nb::enum_<DType>(m, "DType");
  for (const DType dtype : kDTypes) dtypes.value(std::string(name_of(dtype)).c_str(), dtype);
  m.attr("MAX_RANK") = kMaxRank;
  m.def("lowered_operators", &lowered_operators);

  nb::enum_<aten::Node::Kind>(m, "NodeKind")
      .value("operation", aten::Node::Kind::operation)
      .value("view", aten::Node::Kind::view)
      .value("size", aten::Node::Kind::size)
      .value("python", aten::Node::Kind::python);
  nb::class_<aten::ValueId>(m, "TensorId").def(nb::init<int>(), "index"_a);

  nb::class_<aten::Graph>(m, "AtenGraph")
      .def(nb::init<>())
      .def_rw("default_float", &aten::Graph::default_float)
      .def(
          "add_tensor",
          [](aten::Graph& self, std::string name, DType dtype, Shape sizes, const Shape& strides,
             const Size& offset, bool frozen) {
            return add_value(self, {.kind = Kind::tensor,
                                    .type = {dtype, std::move(sizes)},
                                    .strides = strides,
                                    .offset = offset,
                                    .traced_strides = strides,
                                    .name = std::move(name),
                                    .frozen = frozen});
          },
          "name"_a, "dtype"_a, "sizes"_a, "strides"_a, "offset"_a, "frozen"_a)
      .def(
          "set_strides",
          [](aten::Graph& self, int value, Shape strides) {
            self.values.at(value).strides = std::move(strides);
          },
          "value"_a, "strides"_a, "Says that an input comes with other strides than were traced.")
      .def(
          "add_handle",
          [](aten::Graph& self, std::string name) {
            return add_value(self, {.kind = Kind::tensor,
                                    .type = aten::kHandleType,
                                    .is_handle = true,
                                    .name = std::move(name)});
          },
          "name"_a)
      .def(
          "set_schema",
          [](aten::Graph& self, std::vector<std::string> parameters,
             std::vector<std::string> returns, bool draws_numbers) {
            self.nodes.back().schema = {std::move(parameters), std::move(returns), draws_numbers};
          },
          "parameters"_a, "returns"_a, "draws_numbers"_a, "Of the node that was added last.")
      .def(
          "add_branch",
          [](aten::Graph& self, const aten::Graph& branch) {
            self.nodes.back().branches.push_back(std::make_shared<aten::Graph>(branch));
          },
          "branch"_a, "To the node that was added last.")
      .def(
          "add_integer",
          [](aten::Graph& self, const Size& value) {
            return add_value(self, {.kind = Kind::integer, .integer = value});
          },
          "value"_a)
      .def(
          "add_other",
          [](aten::Graph& self, std::string description) {
            return add_value(self, {.description = std::move(description)});
          },
          "description"_a)
      .def(
          "add_node",
          [](aten::Graph& self, aten::Node::Kind kind, std::string op, const nb::dict& arguments,
             std::vector<int> uses, const std::vector<int>& results, std::string location,
             std::string refusal, bool barrier) {
            aten::Node node{kind,
                            std::move(op),
                            {},
                            std::move(uses),
                            results,
                            std::move(location),
                            std::move(refusal),
                            barrier};
            for (const auto [name, value] : arguments) {
              node.arguments.emplace_back(nb::cast<std::string>(name), argument_of(value));
            }
            for (const int result : results) {
              if (result >= 0) self.values.at(result).producer = self.nodes.size();
            }
            self.nodes.push_back(std::move(node));
          },
          "kind"_a, "op"_a, "arguments"_a, "uses"_a, "results"_a, "location"_a, "refusal"_a,
          "barrier"_a)
      .def_rw("inputs", &aten::Graph::inputs)
      .def_rw("outputs", &aten::Graph::outputs)
      .def_rw("first_saved_output", &aten::Graph::first_saved_output);
}

}  // namespace ortbridge::bindings
