#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/handoff/optimizer_step.h"

namespace ortbridge::bindings {

void bind_optimizer(nb::module_& m) {
  using kernels::AdamRule;
  using kernels::AdamSettings;
  nb::class_<AdamSettings>(m, "AdamSettings")
      .def(
          "__init__",
          [](AdamSettings* self, int rule, double learning_rate, double beta1, double beta2,
             double epsilon, double weight_decay, bool corrects_bias, double gradient_scale) {
            if (rule < 0 || rule > static_cast<int>(AdamRule::torch)) {
              throw nb::value_error("ortbridge: Adam's rule must be 0, 1 or 2");
            }
            new (self) AdamSettings{static_cast<AdamRule>(rule),
                                    learning_rate,
                                    beta1,
                                    beta2,
                                    epsilon,
                                    weight_decay,
                                    corrects_bias,
                                    gradient_scale};
          },
          nb::arg("rule"), nb::arg("learning_rate"), nb::arg("beta1"), nb::arg("beta2"),
          nb::arg("epsilon"), nb::arg("weight_decay"), nb::arg("corrects_bias"),
          nb::arg("gradient_scale"));
  m.def("adam_step", [](const AdamSettings& settings, const nb::tuple& rows,
                        const std::string& openmp_library, int threads) {
    return runtime::adam_step(settings, rows.ptr(), {openmp_library, threads});
  });
  m.def("sum_of_squares",
        [](const nb::tuple& tensors, const std::string& openmp_library, int threads) {
          return runtime::sum_of_squares(tensors.ptr(), {openmp_library, threads});
        });
}

}  // namespace ortbridge::bindings
