// The views that lie between a value and what it is a view of.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

class ViewChain {
 public:
  explicit ViewChain(Value value);

  // The first value that is no view.
  Value base() const { return base_; }
  // Whether each element of the base appears exactly once.
  bool is_invertible() const;
  // Whether a view waits for a size that depends on data, and so for more than the base.
  bool waits() const;
  // The same views of `other`, which has the base's shape.
  Value apply(Builder& b, Value other) const;
  // From a value of the chain's last shape back to the base's.
  Value invert(Builder& b, Value other) const;

 private:
  Value base_;
  std::vector<const Node*> views_;  // The last comes first.
};

// Whether strides cannot express the view, so that reading it takes a copy.
bool needs_copy(Value view);
// Whether two values are known to have the same elements in the same places.
bool same_elements(Value a, Value b);

struct Reader {
  Node* node;
  Value view;
};
// The nodes other than views that use `value`, directly or through views.
std::vector<Reader> readers_of(Value value);
// Whether they are so many that a pass which listed them for each would take quadratic time.
bool has_many_readers(Value value);

// The tensor of `narrow` that a float32 `value` was widened from. Null if there is none, or if the
// graph overwrites it, so that a later reader would get the new contents.
Value before_widening(Builder& b, Value value, DType narrow = DType::bfloat16);

}  // namespace ortbridge
