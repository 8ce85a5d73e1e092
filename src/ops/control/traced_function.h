// A function that PyTorch traced for one of its control-flow operators.
//
// Its first inputs are its own, such as a loop's state. The others are the same in each call of it.
// A node has those parted into the arguments `tensors` and `integers`.
#pragma once

#include "ops/registry.h"

namespace ortbridge {

class TracedFunctions {
 public:
  // The node has `count` functions, each with `own` inputs of its own.
  TracedFunctions(const Call& call, size_t count, size_t own);

  // Those of `tensors` that some function reads. An operand that is a view has to be copied.
  const Values& captured() const { return captured_; }

  // `operands` are the function's own inputs, and then what stands for `captured`. An integer comes
  // and goes as an int64 of rank 0. Outputs that are None are left out.
  Values lower(Builder& b, size_t function, const Values& operands) const;

 private:
  const Call& call_;
  size_t own_;
  // Of each captured value, among `tensors`.
  std::vector<size_t> places_;
  Values captured_;
};

// The types of the node's results but for those that are None. An integer is an int64 of rank 0.
std::vector<Type> present_results(const Call& call);
// Puts a null in the place of each result that is None.
Values with_absent_results(const Call& call, Values results);

}  // namespace ortbridge
