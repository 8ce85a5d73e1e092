// Lets the caller of a run on the CPU hear how far it has come.
#pragma once

#include <functional>

#include "ort_ops/core/library.h"

namespace ortbridge::ort_ops {

// While it lives, it gets the attribute `progress` of each kernel that this thread has run. ONNX
// Runtime runs a sequential session on the thread that calls it.
class ORTBRIDGE_EXPORT ProgressListener {
 public:
  explicit ProgressListener(std::function<void(int)> hear);
  ProgressListener(const ProgressListener&) = delete;
  ProgressListener& operator=(const ProgressListener&) = delete;
  ~ProgressListener();

  // Does nothing if nobody listens.
  static void tell(int progress);

 private:
  std::function<void(int)> hear_;
  ProgressListener* outer_;
};

}  // namespace ortbridge::ort_ops
