#include "plan/export.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"

namespace ortbridge::bindings {

void bind_export(nb::module_& m) {
  using namespace nb::literals;
  using plan::Export;
  using Names = std::vector<std::string>;
  m.def("export_refusals", &plan::export_refusals, "graph"_a, "target"_a);
  nb::class_<Export::Weight>(m, "Weight")
      .def_ro("name", &Export::Weight::name)
      .def_ro("nbytes", &Export::Weight::bytes)
      .def_ro("sources", &Export::Weight::sources)
      .def_ro("offset", &Export::Weight::offset)
      .def_prop_ro("recipe", [](const Export::Weight& self) {
        return nb::bytes(self.recipe.data(), self.recipe.size());
      });
  nb::class_<Export>(m, "Export")
      .def(nb::init<const aten::Graph&, const Target&, const Names&, const Names&,
                    std::map<std::string, std::string>, uint64_t, const Quantization&>(),
           "graph"_a, "target"_a, "input_names"_a, "output_names"_a, "size_names"_a,
           "largest_model"_a, "quantization"_a)
      .def_prop_ro("layers", &Export::layers, nb::rv_policy::copy)
      .def_prop_ro("weights", &Export::weights, nb::rv_policy::copy)
      .def(
          "pieces",
          [](const Export& self, const nb::bytes& external_file) {
            std::vector<nb::bytes> pieces;
            for (const std::string& piece : self.pieces(external_file.c_str())) {
              pieces.emplace_back(piece.data(), piece.size());
            }
            return pieces;
          },
          "external_file"_a);
}

}  // namespace ortbridge::bindings
