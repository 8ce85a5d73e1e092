#include "bindings/handoff/snapshot.h"

#include "bindings/bindings.h"

namespace ortbridge::bindings {

void bind_snapshot(nb::module_& m) {
  using nb::handle;
  using runtime::Snapshot;
  nb::class_<Snapshot>(m, "Snapshot")
      .def(nb::init<>())
      .def("note", [](Snapshot& self, handle x) { return self.note(x.ptr()); })
      .def("note_entry",
           [](Snapshot& self, size_t place, handle key) { self.note_entry(place, key.ptr()); })
      .def("note_length", &Snapshot::note_length)
      .def("note_all_members", &Snapshot::note_all_members)
      .def("note_attribute", [](Snapshot& self, handle x,
                                const nb::str& name) { self.note_attribute(x.ptr(), name.ptr()); })
      .def("note_instance_dict", [](Snapshot& self, handle x) { self.note_instance_dict(x.ptr()); })
      .def("note_tensors", [](Snapshot& self, handle tensors,
                              handle check) { self.note_tensors(tensors.ptr(), check.ptr()); })
      .def("holds", &Snapshot::holds);
}

}  // namespace ortbridge::bindings
