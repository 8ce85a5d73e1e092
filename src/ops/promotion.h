// PyTorch's type promotion, for the lowerings of elementwise operators.
#pragma once

#include "ops/registry.h"

namespace ortbridge {

// torch.result_type of two arguments. Numbers yield to tensors of rank 0, and those to other
// tensors, unless they are of a higher kind.
DType result_type(const Call& call, std::string_view first, std::string_view second);

// The argument rounded to `dtype`, as eager's kernel gets it, and ready for arithmetic.
inline Value promoted(Builder& b, const Call& call, std::string_view name, DType dtype) {
  return b.widen(call.operand(name, dtype));
}
inline Value promoted(Builder& b, const Call& call, std::string_view name) {
  return promoted(b, call, name, call.result().dtype);
}

// An argument that eager's kernel takes as a number, with no rounding to a 16-bit float.
inline Value parameter(const Call& call, std::string_view name) {
  return call.operand(name, widened(call.result().dtype));
}

// Lowerings of functions of the first one or two arguments, promoted to the result's dtype.
Lower unary(const std::function<Value(Builder&, Value)>& function);
Lower binary(const std::function<Value(Builder&, Value, Value)>& function);

}  // namespace ortbridge
