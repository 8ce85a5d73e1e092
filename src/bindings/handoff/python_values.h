// Python's objects as the values of a model's ports, and back. All of this needs the GIL.
//
//   a tensor of numbers    torch.Tensor
//   a tensor of strings    numpy.ndarray of str; as an input, also nested lists
//   a sequence             list
//   a map                  dict
//   an absent value        None
#pragma once

#include "bindings/handoff/torch_tensor.h"
#include "runtime/port.h"

namespace ortbridge::runtime {

[[noreturn, gnu::cold]] void raise(PyObject* type, const std::string& message);
// Such as "'a', 'b'".
std::string names_of(std::span<const Port> ports);

// Checks `object` against the port, and makes value `i` of it. The value may point into `object`,
// which is replaced if it had to be converted. Gives the value's device.
DLDevice read_input(const Port& port, PyRef& object, OrtValues& values, size_t i);
// Takes value `i`.
PyRef take_output(const Port& port, OrtValues& values, size_t i);

}  // namespace ortbridge::runtime
