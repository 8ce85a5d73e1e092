// Exceptions stop at the border with ONNX Runtime.
#pragma once

#include <onnxruntime_c_api.h>

#include <exception>
#include <string>

namespace ortbridge::library {

template <class Body>
OrtStatus* as_status(const OrtApi& api, const char* name, const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ORT_FAIL, (std::string(name) + ": " + error.what()).c_str());
  }
}

}  // namespace ortbridge::library
