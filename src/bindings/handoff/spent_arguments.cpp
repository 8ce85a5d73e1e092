#include "bindings/handoff/spent_arguments.h"

#include <algorithm>
#include <utility>

namespace ortbridge::runtime {

Dropper::Dropper(std::vector<Spent> spent, size_t batch_bytes)
    : spent_(std::move(spent)), batch_bytes_(batch_bytes) {
  std::ranges::sort(spent_, {}, &Spent::after_nodes);
}

void Dropper::after(int nodes) {
  while (due_ < spent_.size() && spent_[due_].after_nodes <= nodes) bytes_ += spent_[due_++].bytes;
  if (bytes_ < batch_bytes_) return;
  bytes_ = 0;
  ReleasedGil::retake_for([&] {
    for (; dropped_ < due_; ++dropped_) {
      const PyRef spent(std::exchange(*spent_[dropped_].argument, Py_NewRef(Py_None)));
    }
  });
}

}  // namespace ortbridge::runtime
