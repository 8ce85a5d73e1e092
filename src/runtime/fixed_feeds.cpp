#include "runtime/fixed_feeds.h"

#include <algorithm>

namespace ortbridge::runtime {

FixedFeeds::FixedFeeds(const plan::Model& model, bool on_host) {
  for (const plan::Feed& feed : model.feeds) {
    Entry& entry = entries_.emplace_back();
    if (!on_host || feed.from == plan::Feed::From::sizes || !is_constant(feed.type.shape)) continue;
    if (feed.from == plan::Feed::From::prologue) {
      entry = {.index = feed.index, .is_fixed = true, .is_prepared = true};
      continue;
    }
    const plan::Parameter& parameter = model.parameters[feed.index];
    const plan::Layout& layout = parameter.layout;
    if (!is_constant(layout.sizes) || !is_constant(layout.strides)) continue;
    entry = {.index = parameter.argument,
             .first = static_cast<int>(numbers_.size()),
             .type = static_cast<ElementType>(parameter.dtype),
             .rank = static_cast<uint8_t>(layout.sizes.size()),
             .is_fixed = true};
    for (const Shape* shape : {&layout.sizes, &layout.strides}) {
      for (const Size& size : *shape) numbers_.push_back(size.value());
    }
  }
}

bool FixedFeeds::fits(const Entry& entry, const TensorView& view) const {
  const std::span numbers(numbers_.data() + entry.first, 2 * entry.rank);
  return view.data == entry.fed && view.type == entry.type && view.device.device_type == kDLCPU &&
         std::ranges::equal(view.sizes, numbers.first(entry.rank)) &&
         std::ranges::equal(view.strides, numbers.last(entry.rank));
}

}  // namespace ortbridge::runtime
