#include "passes/view_chain.h"

#include <algorithm>

#include "ir/window.h"

namespace ortbridge {

ViewChain::ViewChain(Value value) : base_(value) {
  while (base_.producer() != nullptr && base_.producer()->is_view()) {
    base_ = views_.emplace_back(base_.producer())->input(0);
  }
}

bool ViewChain::is_invertible() const {
  return std::ranges::all_of(views_, [](const Node* view) {
    return view->is("view.transpose") || view->is("view.reshape");
  });
}

bool ViewChain::waits() const {
  return std::ranges::any_of(views_, [](const Node* view) { return !view->after.empty(); });
}

Value ViewChain::apply(Builder& b, Value other) const {
  for (size_t i = views_.size(); i-- > 0;) other = b.rebuild(*views_[i], {other})[0];
  return other;
}

Value ViewChain::invert(Builder& b, Value other) const {
  for (const Node* view : views_) {
    other = view->is("view.reshape")
                ? b.reshape(other, view->input(0).shape())
                : b.transpose(other, inverse_permutation(view->integers("perm")));
  }
  return other;
}

bool needs_copy(Value view) {
  const Node* producer = window_of(view).buffer.producer();
  return producer != nullptr && producer->is_view();
}

bool same_elements(Value a, Value b) {
  if (a == b) return true;
  if (a.base() != b.base() || a.shape() != b.shape()) return false;
  const Window first = window_of(a);
  const Window second = window_of(b);
  for (int d = 0; d < a.rank(); ++d) {
    if (a.size(d) != 1 && first.strides[d] != second.strides[d]) return false;
  }
  return first.buffer == second.buffer && first.offset == second.offset;
}

std::vector<Reader> readers_of(Value value) {
  std::vector<Reader> readers;
  for (Values pending{value}; !pending.empty();) {
    const Value view = pending.back();
    pending.pop_back();
    for (Node* user : view.users()) {
      if (user->is_view() && user->input(0) == view) {
        pending.push_back(user->output());
      } else {
        readers.push_back({user, view});
      }
    }
  }
  return readers;
}

bool has_many_readers(Value value) {
  constexpr size_t kMany = 256;
  size_t count = 0;
  for (Values pending{value}; !pending.empty();) {
    const Value view = pending.back();
    pending.pop_back();
    count += view.users().size();
    if (count > kMany) return true;
    for (const Node* user : view.users()) {
      if (user->is_view()) pending.push_back(user->output());
    }
  }
  return false;
}

Value before_widening(Builder& b, Value value, DType narrow) {
  const ViewChain chain(value);
  const Node* cast = chain.base().made_by("pointwise.cast");
  if (cast == nullptr || cast->input(0).dtype() != narrow || value.dtype() != DType::float32) {
    return {};
  }
  const auto overwrites = [](const Reader& reader) {
    return reader.node->in_place && reader.node->input(0) == reader.view;
  };
  if (std::ranges::any_of(readers_of(cast->input(0).base()), overwrites)) return {};
  return chain.apply(b, cast->input(0));
}

}  // namespace ortbridge
