#include "passes/copy.h"

namespace ortbridge {

Value dense_copy(Builder& b, Value x) {
  const std::string program = "input " + std::string(name_of(x.dtype())) + "; output %0";
  return b.fused("Pointwise", {x}, {x.type()}, {{"program", program}})[0];
}

}  // namespace ortbridge
