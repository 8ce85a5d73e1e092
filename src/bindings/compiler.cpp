// Partitioning, compiling and running an ATen graph.
#include "bindings/handoff/runner.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "plan/archive.h"

namespace ortbridge::bindings {
namespace {

using namespace nb::literals;
using runtime::Runner;

void bind_plan(nb::module_& m) {
  nb::enum_<Device>(m, "Device").value("cpu", Device::cpu).value("cuda", Device::cuda);
  nb::enum_<OperatorSet>(m, "OperatorSet")
      .value("standard", OperatorSet::standard)
      .value("contrib", OperatorSet::contrib)
      .value("native", OperatorSet::native);
  nb::class_<Target>(m, "Target", "It has the features of this processor.")
      .def(
          "__init__",
          [](Target* self, Device device, OperatorSet operators) {
            new (self) Target{device, operators, Features::of_this_processor()};
          },
          "device"_a, "operators"_a)
      .def_prop_ro("has_our_kernels", &Target::has_our_kernels)
      .def_prop_ro("has_cuda_kernels", &Target::has_cuda_kernels);
  nb::class_<plan::Partition>(m, "Partition")
      .def_ro("nodes", &plan::Partition::nodes)
      .def_ro("inputs", &plan::Partition::inputs)
      .def_ro("outputs", &plan::Partition::outputs);
  nb::class_<plan::Refusal>(m, "Refusal")
      .def_ro("node", &plan::Refusal::node)
      .def_ro("reason", &plan::Refusal::reason)
      .def_ro("is_fallback", &plan::Refusal::is_fallback);
  nb::class_<plan::Plan>(m, "Plan")
      .def_ro("steps", &plan::Plan::steps)
      .def_ro("refusals", &plan::Plan::refusals)
      .def_ro("whole", &plan::Plan::whole);
  m.def("can_lower", &can_lower, "graph"_a, "target"_a);
  m.def("partition", &plan::partition, "graph"_a, "target"_a);

  nb::class_<Quantization>(m, "Quantization")
      .def(nb::init<>())
      .def(nb::init<std::string, std::map<std::string, std::string>>(), "format"_a, "weights"_a);
  nb::class_<LayerOutcome>(m, "LayerOutcome")
      .def_ro("weight", &LayerOutcome::weight)
      .def_ro("elements", &LayerOutcome::elements)
      .def_ro("format", &LayerOutcome::format)
      .def_ro("reason", &LayerOutcome::reason);
  nb::class_<plan::Model>(m, "CompiledModel")
      .def_prop_ro(
          "bytes",
          [](const plan::Model& self) { return nb::bytes(self.bytes.data(), self.bytes.size()); })
      .def_ro("origins", &plan::Model::origins)
      .def_ro("programs", &plan::Model::programs)
      .def_ro("node_counts", &plan::Model::node_counts);
  nb::class_<plan::Executable>(m, "Executable")
      .def_ro("prologue", &plan::Executable::prologue)
      .def_ro("main", &plan::Executable::main)
      .def_ro("layers", &plan::Executable::layers, nb::rv_policy::copy)
      .def("to_bytes",
           [](const plan::Executable& self) {
             const std::string bytes = plan::to_bytes(self);
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def_static(
          "from_bytes",
          [](const nb::bytes& bytes) { return plan::from_bytes({bytes.c_str(), bytes.size()}); })
      .def(
          "saved_strides",
          [](const plan::Executable& self, size_t index) -> std::optional<Shape> {
            const plan::Result& result = self.results.at(index);
            if (result.kind != plan::Result::Kind::view_of_fetch ||
                !self.main.fetches[result.index].saved)
              return std::nullopt;
            return result.layout.strides;
          },
          "index"_a, "The strides of a result, if the compiler was free to choose them.");
  m.def(
      "compile",
      [](const aten::Graph& graph, const plan::Partition& partition, const Target& target,
         bool optimize, bool checks_indices, const Quantization& quantization) {
        return plan::compile(graph, partition, {target, optimize, checks_indices, quantization});
      },
      "graph"_a, "partition"_a, "target"_a, "optimize"_a, "checks_indices"_a, "quantization"_a);
}

}  // namespace

void bind_compiler(nb::module_& m) {
  bind_plan(m);
  nb::class_<Runner>(m, "Runner", nb::dynamic_attr())
      .def(
          "__init__",
          [](Runner* self, const plan::Executable& executable,
             const runtime::SessionSettings& session, std::optional<int> cuda_device,
             bool resizable_results) {
            const DLDevice device = cuda_device ? DLDevice{kDLCUDA, *cuda_device} : runtime::kHost;
            new (self) Runner(executable, {session, device, resizable_results});
          },
          "executable"_a, "session"_a, "cuda_device"_a.none(), "resizable_results"_a)
      .def(
          "__call__",
          [](Runner& self, const nb::list& arguments) {
            // The caller's list lets go of them, and the call may replace them by None.
            struct Held {
              std::vector<PyObject*> items;
              ~Held() {
                for (PyObject* item : items) Py_DECREF(item);
              }
            } held{runtime::items_of(arguments.ptr())};
            for (PyObject* item : held.items) Py_INCREF(item);
            nb::borrow<nb::list>(arguments).clear();
            return nb::steal(self.call(held.items).release());
          },
          "arguments"_a, "Runs the graph, and empties the list of arguments.")
      .def_prop_ro("idle_providers",
                   [](Runner& self) {
                     return self.session() ? self.session()->idle_providers()
                                           : std::vector<std::string>();
                   })
      .def("end_profiling", [](Runner& self) -> std::optional<std::string> {
        if (self.session() == nullptr) return std::nullopt;
        return self.session()->end_profiling();
      });
}

}  // namespace ortbridge::bindings
