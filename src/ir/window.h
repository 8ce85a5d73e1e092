// Where the elements of a view lie in memory.
#pragma once

#include "ir/graph.h"

namespace ortbridge {

struct Window {
  // The value whose dense elements the window is laid over. It is itself a view only where strides
  // cannot express a reshape, and is then copied.
  Value buffer;
  Size offset;
  Shape sizes;
  Shape strides;

  // Whether this is all of the buffer, in the buffer's order.
  bool is_whole() const;
};

// Follows the views that lead to `value`.
Window window_of(Value value);

// Whether `strides` are row-major, but for axes of size 1.
bool is_dense(const Shape& sizes, const Shape& strides);
// The permutation that makes these strides row-major, if there is one.
std::optional<Integers> dense_order(const Shape& sizes, const Shape& strides);
// The axes from the largest stride to the smallest, as far as that can be told. An axis that is
// repeated or of size 1 keeps its place.
Integers memory_order(const Shape& sizes, const Shape& strides);

}  // namespace ortbridge
