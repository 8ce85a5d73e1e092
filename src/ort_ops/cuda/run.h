// The CUDA operators as the runtime sees them.
#pragma once

#include <onnxruntime_c_api.h>

#include <functional>
#include <string>

#include "ort_ops/core/library.h"

namespace ortbridge::cuda {

// Loads CUDA's driver, NVRTC, and the library that links to PyTorch's C interface.
ORTBRIDGE_EXPORT void connect(const std::string& driver_path, const std::string& nvrtc_path,
                              const std::string& torch_path);

// The operators, for the provider of this name. They use nothing of the provider's but its place in
// ONNX Runtime, so tests run them in the CPU's, over a stand-in for the driver.
ORTBRIDGE_EXPORT OrtCustomOpDomain* operator_domain(const OrtApi& api, const std::string& provider);

// While it lives, the operators that this thread runs work on `stream`. ONNX Runtime runs a
// sequential session on the thread that calls it.
class ORTBRIDGE_EXPORT Run {
 public:
  // `device` is PyTorch's. `after_node` gets the number of nodes that have been launched.
  Run(int device, void* stream, std::function<void(int)> after_node);
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run();

  static Run& current();
  void finish_node() { after_node_(++nodes_done_); }

  const int device;
  void* const stream;
  // Whether that is why a node failed.
  bool out_of_memory = false;

 private:
  std::function<void(int)> after_node_;
  int nodes_done_ = 0;
  Run* outer_;
};

}  // namespace ortbridge::cuda
