#pragma once

#include <stdexcept>
#include <string>

namespace ortbridge {

// An operator cannot be lowered as it was called, so PyTorch will run it. The message completes the
// sentence "aten.x has no lowering for ...". Any other exception is a fault of ours.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

inline void unsupported_if(bool condition, const char* what) {
  if (condition) throw Unsupported(what);
}

}  // namespace ortbridge
