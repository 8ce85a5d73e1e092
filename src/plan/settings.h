// How a graph is compiled.
#pragma once

#include "schema/target.h"

namespace ortbridge::plan {

struct Settings {
  Target target;
  bool optimize = true;
  // For a provider whose own kernels do not.
  bool checks_indices = false;
};

}  // namespace ortbridge::plan
