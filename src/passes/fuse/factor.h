#pragma once

#include "ir/graph.h"

namespace ortbridge {

struct Scaled {
  Value value;
  double factor;
};

// Sees `x` as a tensor of the same type times a positive constant, if that constant is so moderate
// that applying it later does not change what overflows in practice.
std::optional<Scaled> split_factor(Value x);

}  // namespace ortbridge
