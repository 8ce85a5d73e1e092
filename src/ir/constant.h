// Numbers as the bytes of a constant tensor.
#pragma once

#include <string>
#include <string_view>

#include "schema/dtype.h"

namespace ortbridge {

// One element. Integers wrap and floats round to the nearest, as PyTorch's casts do.
std::string encode(double value, DType dtype);
std::string encode(int64_t value, DType dtype);

// The first element of `bytes`.
double decode_real(std::string_view bytes, DType dtype);
int64_t decode_integer(std::string_view bytes, DType dtype);

}  // namespace ortbridge
