// The one place where a running graph calls back into Python.
#include "ort_ops/collectives/transport.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "bindings/handoff/torch_tensor.h"

namespace ortbridge::bindings {
namespace {

using namespace collectives;

// Only text can pass through ONNX Runtime.
template <class Body>
auto in_python(const Body& body) {
  const nb::gil_scoped_acquire gil;
  try {
    try {
      return body();
    } catch (const runtime::PythonError&) {
      throw nb::python_error();
    }
  } catch (const nb::python_error& error) {
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    throw std::runtime_error(nb::str(error.value()).c_str());
  }
}

nb::object borrow(const Request& request, const Buffer& buffer) {
  if (runtime::size_of(request.type) == 0) {
    throw std::invalid_argument("tensors of " + runtime::name_of(request.type) + " cannot be sent");
  }
  const DLDevice device =
      request.cuda_device < 0 ? runtime::kHost : DLDevice{kDLCUDA, request.cuda_device};
  return nb::steal(
      runtime::wrap_tensor(nullptr, {buffer.data, request.type, {&buffer.count, 1}, {}, device})
          .release());
}

class PythonTransport : public Transport {
 public:
  PythonTransport(nb::callable group_size, nb::callable exchange)
      : group_size_(std::move(group_size)), exchange_(std::move(exchange)) {}

  int64_t group_size(const std::string& group) const override {
    return in_python([&] { return nb::cast<int64_t>(group_size_(group)); });
  }

  void exchange(const Request& request) const override {
    in_python([&] {
      const Settings& settings = request.settings;
      exchange_(settings.kind, settings.group, borrow(request, request.input),
                borrow(request, request.output), settings.reduce_op, settings.root, request.rows,
                request.sent, request.received);
    });
  }

 private:
  nb::callable group_size_, exchange_;
};

}  // namespace

void bind_transport(nb::module_& m) {
  nb::enum_<Kind>(m, "Collective")
      .value("all_reduce", Kind::all_reduce)
      .value("all_gather", Kind::all_gather)
      .value("reduce_scatter", Kind::reduce_scatter)
      .value("all_to_all", Kind::all_to_all)
      .value("broadcast", Kind::broadcast);
  m.def("connect_transport", [](nb::callable group_size, nb::callable exchange) {
    set_transport(std::make_unique<PythonTransport>(std::move(group_size), std::move(exchange)));
  });
}

}  // namespace ortbridge::bindings
