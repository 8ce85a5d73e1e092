// ONNX's Loop, for definitions whose number of steps is too large to unroll, or is not constant.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge {

// Builds one step in a graph of its own, so it may use no value but those it is given. `index` is
// an int64 of rank 0. It gives the next state, and then any values to be collected.
using LoopStep = std::function<Values(Builder&, Value index, const Values& state)>;

// Gives the last state, and then each collected value with a new first axis of `count`. A symbolic
// size that the step uses must be the size of an axis of the state.
Values repeat(Builder& b, const Size& count, const Values& state, const LoopStep& step);

}  // namespace ortbridge
