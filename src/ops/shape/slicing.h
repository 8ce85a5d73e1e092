// The arithmetic that a view shares with its gradient and with the operator that writes through it.
#pragma once

#include "ir/window.h"
#include "ops/registry.h"

namespace ortbridge {

struct Range {
  Size start;
  Size length;
  int64_t step;
};

// What the arguments `start`, `end` and `step` pick from an axis of `size`, by Python's rules.
Range slice_range(const Call& call, const Size& size);
// Counts a negative index from the end.
Size wrapped_index(const Size& index, const Size& size);
// The diagonal of x that the arguments `offset`, `dim1` and `dim2` name.
Value diagonal(Builder& b, Value x, const Call& call, const Shape& shape);
Window diagonal_window(Value x, const Call& call, const Shape& shape);

struct Storage {
  // The argument, permuted to the order that it has in eager PyTorch's memory.
  Value elements;
  Integers order;
  // Of the window that the arguments `size`, `stride` and `storage_offset` describe.
  Size offset;
};

// Throws Unsupported if the window may reach memory outside the argument.
Storage storage_of(Builder& b, const Call& call, std::string_view name);

}  // namespace ortbridge
