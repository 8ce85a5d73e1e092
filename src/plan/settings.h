// How a graph is compiled.
#pragma once

#include "passes/quantize/quantize.h"

namespace ortbridge::plan {

struct Settings {
  Target target;
  bool optimize = true;
  // For a provider whose own kernels do not.
  bool checks_indices = false;
  // Not inside regions.
  Quantization quantization;
};

}  // namespace ortbridge::plan
