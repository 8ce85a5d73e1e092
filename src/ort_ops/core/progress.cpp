#include "ort_ops/core/progress.h"

#include <utility>

namespace ortbridge::ort_ops {
namespace {

thread_local ProgressListener* current = nullptr;

}  // namespace

ProgressListener::ProgressListener(std::function<void(int)> hear)
    : hear_(std::move(hear)), outer_(std::exchange(current, this)) {}

ProgressListener::~ProgressListener() { current = outer_; }

void ProgressListener::tell(int progress) {
  if (current != nullptr) current->hear_(progress);
}

}  // namespace ortbridge::ort_ops
