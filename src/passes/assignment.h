// An assignment to a slice is traced as a Concat of the target's own slices around one new part.
#pragma once

#include <functional>

#include "ir/graph.h"

namespace ortbridge {

struct Assignment {
  // Null if nothing changes, as in the second half of out[i] += x.
  Value part;
  int axis = 0;
  Size start;
};

// `keeps` says whether a part, which lands at `start` along `axis`, is the target's own slice
// there.
using KeepsSlice = std::function<bool(Value part, int axis, const Size& start)>;

// Nothing if more than one part changes.
std::optional<Assignment> as_assignment(const Node& concat, const KeepsSlice& keeps);

}  // namespace ortbridge
