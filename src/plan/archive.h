// An executable as bytes. They serve only the build that wrote them, so they are for a cache.
#pragma once

#include "plan/executable.h"

namespace ortbridge::plan {

std::string to_bytes(const Executable& executable);
// Throws std::invalid_argument if the bytes are damaged.
Executable from_bytes(std::string_view bytes);

}  // namespace ortbridge::plan
