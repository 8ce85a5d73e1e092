// One function for each file in this folder.
#pragma once

#include <nanobind/nanobind.h>

namespace ortbridge::bindings {

namespace nb = nanobind;

void bind_aten_graph(nb::module_& m);
void bind_engine(nb::module_& m);
void bind_export(nb::module_& m);
void bind_compiler(nb::module_& m);
void bind_ir(nb::module_& m);
void bind_optimizer(nb::module_& m);
void bind_session(nb::module_& m);
void bind_snapshot(nb::module_& m);
void bind_transport(nb::module_& m);

}  // namespace ortbridge::bindings
