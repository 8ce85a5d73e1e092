// Compiles kernels with NVRTC, and launches them with CUDA's driver.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace ortbridge::cuda {

// Later calls change nothing.
void load_driver(const std::string& driver_path, const std::string& nvrtc_path);

int multiprocessor_count(int device);

class Function {
 public:
  Function() = default;
  // `source` follows the prelude. Each text is compiled once for each device, whose context must be
  // the current one.
  Function(int device, const std::string& name, const std::string& source);

  explicit operator bool() const { return handle_ != nullptr; }
  // `parameters` has the address of each.
  void launch(int64_t blocks, int threads, void* stream, std::span<void*> parameters) const;

 private:
  void* handle_ = nullptr;
};

}  // namespace ortbridge::cuda
