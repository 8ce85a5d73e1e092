#include "passes/copy.h"

#include "passes/formula.h"

namespace ortbridge {
namespace {

std::string copy_program(DType dtype) {
  return "input " + std::string(name_of(dtype)) + "; output %0";
}

}  // namespace

Value dense_copy(Builder& b, Value x) {
  return b.fused("Pointwise", {x}, {x.type()}, {{"program", copy_program(x.dtype())}})[0];
}

bool is_copy(const Node& node) {
  return node.is(kPointwiseOp) && node.text("program") == copy_program(node.output().dtype());
}

}  // namespace ortbridge
