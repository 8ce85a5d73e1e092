#include "passes/assignment.h"

#include "ir/builder.h"

namespace ortbridge {

std::optional<Assignment> as_assignment(const Node& concat, const KeepsSlice& keeps) {
  Assignment found{.axis = normal_axis(concat.integer("axis"), concat.output().rank())};
  Size start = 0;
  for (const Value part : concat.inputs) {
    if (!keeps(part, found.axis, start)) {
      if (found.part) return std::nullopt;
      found.part = part;
      found.start = start;
    }
    start = start + part.size(found.axis);
  }
  return found;
}

}  // namespace ortbridge
