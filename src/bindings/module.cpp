#include "bindings/bindings.h"

NB_MODULE(_core, m) {
  using namespace ortbridge::bindings;
  m.doc() = "The C++ core of ortbridge.";
  // Dynamo's caches keep compiled graphs until the process ends.
  nb::set_leak_warnings(false);
  bind_engine(m);
  bind_aten_graph(m);
  bind_compiler(m);
  bind_ir(m);
  bind_export(m);
  bind_optimizer(m);
  bind_session(m);
  bind_snapshot(m);
  bind_transport(m);
}
