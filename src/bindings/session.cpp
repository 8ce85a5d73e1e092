#include "runtime/session.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/handoff/tensor_session.h"

namespace ortbridge::bindings {
namespace {

using namespace runtime;

// A bound __call__ would cost a tenth of a small model's whole run.
PyObject* call_session(PyObject* self, PyObject* positional, PyObject* named) {
  try {
    if (!nb::inst_ready(self)) throw std::logic_error("ortbridge: the session is not initialized");
    return nb::inst_ptr<TensorSession>(self)->call(positional, named).release();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception& error) {
    set_python_error(error);
  }
  return nullptr;
}

nb::object run(const TensorSession& self, nb::handle names, nb::handle feeds, nb::handle options) {
  if (!options.is_none()) throw nb::type_error("ortbridge: run_options must be None");
  return nb::steal(self.run(names.ptr(), feeds.ptr()).release());
}

}  // namespace

void bind_session(nb::module_& m) {
  nb::class_<Port>(m, "Port")
      .def_ro("name", &Port::name)
      .def_prop_ro("dtype_name", [](const Port& port) { return name_of(port.type); })
      .def_prop_ro("description", &Port::description)
      .def_prop_ro("type", &Port::onnx_type)
      .def_ro("sizes", &Port::sizes)
      .def_ro("size_names", &Port::size_names);

  nb::class_<Metadata>(m, "Metadata", "What a model says of itself.")
      .def_ro("producer_name", &Metadata::producer_name)
      .def_ro("graph_name", &Metadata::graph_name)
      .def_ro("domain", &Metadata::domain)
      .def_ro("description", &Metadata::description)
      .def_ro("graph_description", &Metadata::graph_description)
      .def_ro("version", &Metadata::version)
      .def_ro("custom_metadata_map", &Metadata::custom);

  nb::class_<Session>(m, "Model")
      .def_prop_ro("idle_providers", &Session::idle_providers)
      .def(
          "__init__",
          [](Session* self, const nb::bytes& model, const SessionSettings& settings) {
            const std::string_view bytes(model.c_str(), model.size());
            const ReleasedGil released;
            new (self) Session(bytes, settings);
          },
          nb::arg("model"), nb::arg("settings"))
      .def(
          "__init__",
          [](Session* self, const std::filesystem::path& path, const SessionSettings& settings) {
            const ReleasedGil released;
            new (self) Session(ModelPath{path.string()}, settings);
          },
          nb::arg("model"), nb::arg("settings"))
      .def_prop_ro("inputs", &Session::inputs, nb::rv_policy::copy)
      .def_prop_ro("defaulted_inputs", &Session::defaulted_inputs, nb::rv_policy::copy)
      .def("metadata", &Session::metadata)
      .def_prop_ro("outputs", &Session::outputs, nb::rv_policy::copy);

  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(call_session)}, {}};
  nb::class_<TensorSession>(m, "TensorSession", nb::type_slots(slots))
      .def(nb::init<std::shared_ptr<Session>, TensorSession::OpenOnCuda>(), nb::arg("model"),
           nb::arg("open_on_cuda"))
      .def("run", run, nb::arg("names").none(), nb::arg("feeds"),
           nb::arg("run_options") = nb::none(), "The named outputs, or all for None, as a list.")
      .def("run", run, nb::arg("output_names").none(), nb::arg("input_feed"),
           nb::arg("run_options") = nb::none(), "The same with the keywords of InferenceSession.");
}

}  // namespace ortbridge::bindings
