// ONNX's If: two graphs, of which one runs.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge {

// Builds one side in a graph of its own, so it may use no value but those it is given. It may use
// any symbol of the outer graph.
using Branch = std::function<Values(Builder&, const Values& operands)>;

// `condition` has one element. The sides give the dtypes and ranks of `results`. Where their sizes
// differ, the result has a symbol that the caller binds.
Values branch(Builder& b, Value condition, const Values& operands, const std::vector<Type>& results,
              const Branch& if_true, const Branch& if_false);

}  // namespace ortbridge
