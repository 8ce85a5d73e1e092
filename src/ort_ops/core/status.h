// No exception reaches ONNX Runtime.
#pragma once

#include <onnxruntime_c_api.h>

#include <exception>
#include <string>

#include "kernels/core/operator.h"

namespace ortbridge::ort_ops {

// Stands for kernels::BadMatrix. ONNX Runtime hands a kernel's code on, and has no use for this
// one.
inline constexpr OrtErrorCode kBadMatrix = ORT_ENGINE_ERROR;

template <class Body>
OrtStatus* as_status(const OrtApi& api, const char* name, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    const bool is_matrix = dynamic_cast<const kernels::BadMatrix*>(&error) != nullptr;
    return api.CreateStatus(is_matrix ? kBadMatrix : ORT_FAIL,
                            (std::string(name) + ": " + error.what()).c_str());
  }
}

}  // namespace ortbridge::ort_ops
