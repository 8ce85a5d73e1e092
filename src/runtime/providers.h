// ONNX Runtime's several ways of adding an execution provider, behind the names that Python uses.
#pragma once

#include "runtime/session.h"

namespace ortbridge::runtime {

// Throws, with a list of those present, if the library lacks the provider.
void append_provider(OrtSessionOptions* options, const std::string& name, const Entries& entries);

}  // namespace ortbridge::runtime
