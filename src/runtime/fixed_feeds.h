// Remembers where a model's inputs of fixed shape lay in the last call. Weights seldom move, and to
// work out each one's sizes again would cost a trip to memory for every term.
#pragma once

#include "plan/executable.h"
#include "runtime/tensor_view.h"

namespace ortbridge::runtime {

class FixedFeeds {
 public:
  struct Entry {
    // Null until it has been fed, and for ever if its shape varies.
    const void* fed = nullptr;
    // Of the argument, or of the prologue's output.
    int index = 0;
    // Where its sizes start in `numbers_`. Its strides follow.
    int first = 0;
    ElementType type{};
    uint8_t rank = 0;
    bool is_fixed = false;
    bool is_prepared = false;
  };

  // It remembers nothing unless the tensors are `on_host`.
  FixedFeeds(const plan::Model& model, bool on_host);

  const Entry& operator[](size_t feed) const { return entries_[feed]; }
  void note_fed(size_t feed, const void* data) {
    if (entries_[feed].is_fixed) entries_[feed].fed = data;
  }
  // Whether an argument is just what was fed.
  bool fits(const Entry& entry, const TensorView& view) const;

 private:
  std::vector<Entry> entries_;
  std::vector<int64_t> numbers_;
};

}  // namespace ortbridge::runtime
