// What a graph is compiled for.
#pragma once

#include "schema/processor.h"

namespace ortbridge {

// Where our kernels run. Any other provider's graph is for the CPU, as far as the compiler knows.
enum class Device { cpu, cuda };

// Which operators a finished graph may hold besides standard ONNX: none, ONNX Runtime's
// com.microsoft operators, or our kernels. On a GPU, a native graph holds our kernels alone.
enum class OperatorSet { standard, contrib, native };

// What the processor does fast. A graph runs on one without them too.
struct Features {
  bool bfloat16_matmuls = false;

  static Features of_this_processor() {
    return {processor_has(Extension::avx512_bfloat16) || processor_has(Extension::arm_bfloat16)};
  }
};

struct Target {
  Device device = Device::cpu;
  OperatorSet operators = OperatorSet::native;
  Features features;

  // Ours read views in place, and may write an input.
  bool has_our_kernels() const { return operators == OperatorSet::native; }
  bool has_cpu_kernels() const { return has_our_kernels() && device == Device::cpu; }
  bool has_cuda_kernels() const { return has_our_kernels() && device == Device::cuda; }
};

}  // namespace ortbridge
