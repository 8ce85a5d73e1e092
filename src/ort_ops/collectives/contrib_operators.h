// The collectives in the `com.microsoft` domain, under the names of ONNX Runtime's NCCL build.
#pragma once

#include <onnxruntime_c_api.h>

#include <vector>

namespace ortbridge::collectives {

// Each for the CPU and for the CUDA provider. They last as long as the process.
std::vector<const OrtCustomOp*> contrib_operators();

}  // namespace ortbridge::collectives
