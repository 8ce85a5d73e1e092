// What the custom-operator library exports.
#pragma once

#include <onnxruntime_c_api.h>

#define ORTBRIDGE_EXPORT __attribute__((visibility("default")))

// The entry point that ONNX Runtime looks for in a custom-operator library.
extern "C" ORTBRIDGE_EXPORT OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                         const OrtApiBase* base);

namespace ortbridge::ort_ops {

// The oldest C API that has all we call.
inline constexpr uint32_t kApiVersion = 24;

// The collectives under their com.microsoft names, which RegisterCustomOps leaves out.
ORTBRIDGE_EXPORT OrtCustomOpDomain* contrib_collectives(const OrtApi& api);

// How many threads a kernel plans for. ONNX Runtime does not tell a kernel the size of its pool, so
// this is the number of processors until the owner of the pool sets it.
ORTBRIDGE_EXPORT int worker_count();
ORTBRIDGE_EXPORT void set_worker_count(int count);

ORTBRIDGE_EXPORT const char* simd_target_name();

}  // namespace ortbridge::ort_ops
