// The passes and the declarations, for tests and for the manual, and the form of attributes.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "ir/text.h"
#include "ir/verifier.h"
#include "onnx/writer.h"
#include "passes/passes.h"

namespace ortbridge::bindings {

void bind_ir(nb::module_& m) {
  using namespace nb::literals;
  m.def("pass_names", &passes::names);
  m.def(
      "run_pass",
      [](std::string_view name, std::string_view text) {
        const std::unique_ptr<Graph> graph = parse_graph(text);
        verify(*graph);
        passes::run(*graph, name);
        verify(*graph);
        return to_string(*graph);
      },
      "name"_a, "text"_a);
  m.def(
      "encode_attributes",
      [](const std::map<std::string, onnx::AnyAttribute>& attributes) {
        const std::string encoded = onnx::encode_attributes(attributes);
        return nb::bytes(encoded.data(), encoded.size());
      },
      "attributes"_a);
  m.def("kernel_declarations", [] {
    constexpr const char* kKinds[] = {"int", "float", "string", "ints", "sizes"};
    std::vector<std::vector<std::string>> rows;
    for (const schema::Operator& op : schema::kOurs) {
      if (op.home != schema::cpu && op.home != schema::cpu_in_place) continue;
      auto& row = rows.emplace_back();
      for (const std::string_view part : {op.type(), op.operands, op.results})
        row.emplace_back(part);
      for (const auto& [name, kind] : op.attributes) {
        if (!name.empty()) row.push_back(std::string(name) + ": " + kKinds[static_cast<int>(kind)]);
      }
    }
    return rows;
  });
}

}  // namespace ortbridge::bindings
