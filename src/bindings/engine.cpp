#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/handoff/gpu.h"
#include "bindings/handoff/torch_calls.h"
#include "ort_ops/core/library.h"
#include "ort_ops/core/team.h"
#include "ort_ops/cuda/run.h"
#include "runtime/arena.h"
#include "runtime/interrupt.h"
#include "runtime/providers.h"

namespace ortbridge::bindings {

void bind_engine(nb::module_& m) {
  using namespace runtime;
  nb::register_exception_translator([](const std::exception_ptr& error, void*) {
    try {
      std::rethrow_exception(error);
    } catch (const PythonError&) {
      return;
    } catch (const OrtError& failure) {
      set_python_error(failure);
    }
  });

  m.def("connect_torch", [](nb::handle tensor_class, nb::handle empty_on_host) {
    connect_torch(tensor_class.ptr());
    set_host_allocator(empty_on_host.ptr());
  });
  m.def("connect_gpu", [](const std::string& driver, const std::string& nvrtc,
                          const std::string& torch, nb::handle to_handle, nb::handle to_tensor) {
    cuda::connect(driver, nvrtc, torch);
    set_handle_converters(to_handle.ptr(), to_tensor.ptr());
  });
  m.def("start_engine", &start_engine, nb::arg("library_path"), nb::arg("threads"));
  m.def("end_runs_on_interrupt", &end_runs_on_interrupt);
  m.def("set_team", &ort_ops::set_team, nb::arg("pytorch"), nb::arg("size"), nb::arg("follows"),
        nb::arg("borrows"));
  m.def("available_providers", &available_providers);
  m.def("register_plugin", &register_plugin);
  m.def("provider_devices", [] {
    std::vector<std::vector<std::string>> all;
    for (const ProviderDevice& x : provider_devices())
      all.push_back({x.provider, x.type, x.vendor});
    return all;
  });
  m.def("onnxruntime_version", [] { return api_base().GetVersionString(); });
  m.def("simd_target", &ort_ops::simd_target_name);
  m.def("arena_bytes_in_use", &arena::bytes_in_use);

  nb::class_<SessionSettings>(m, "SessionSettings")
      .def(nb::init<>())
      .def_rw("providers", &SessionSettings::providers)
      .def_rw("config", &SessionSettings::config)
      .def_rw("optimizer_level", &SessionSettings::optimizer_level)
      .def_rw("disabled_optimizers", &SessionSettings::disabled_optimizers)
      .def_rw("profile_prefix", &SessionSettings::profile_prefix);
}

}  // namespace ortbridge::bindings
