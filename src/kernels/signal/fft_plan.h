// Fourier transforms of one length, not normalized, of as many rows at once as a vector has lanes.
#pragma once

#include <memory>

#include "schema/dtype.h"

namespace ortbridge::kernels {

// Holds buffers, so it serves one thread at a time. An element of `signal` is one vector, and one
// of `values` or `bins` is a vector of real parts and then one of imaginary parts.
class FftPlan {
 public:
  struct Key {
    DType dtype;
    int lanes, length;
    bool operator==(const Key&) const = default;
  };

  virtual ~FftPlan() = default;
  // From `values` to `bins`.
  virtual void forward() = 0;
  // From `signal` to the lower half of `bins`.
  virtual void forward_from_real() = 0;
  // From the lower half of `values` to `signal`.
  virtual void inverse_to_real() = 0;

  Key key{};
  void *signal = nullptr, *values = nullptr, *bins = nullptr;
};

// For vectors of 32 and of 64 bytes, on x86-64.
std::unique_ptr<FftPlan> avx2_plan(const FftPlan::Key& key);
std::unique_ptr<FftPlan> avx512_plan(const FftPlan::Key& key);

}  // namespace ortbridge::kernels
