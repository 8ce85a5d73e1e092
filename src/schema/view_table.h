// How an operator of the `ortbridge` domain gets strided operands, which ONNX does not have.
//
// The node's input 0 is an int64 vector with one entry for each operand:
//   kAbsentOperand                        an optional operand that is not given
//   kWholeBuffer                          the node's next input, as it is
//   rank, offset, sizes..., strides...    a window of the node's next input, in elements
// Inputs that the table does not reach are never read. They only order the node after others.
#pragma once

#include <cstdint>

namespace ortbridge {

inline constexpr int64_t kWholeBuffer = -1;
inline constexpr int64_t kAbsentOperand = -2;

inline constexpr const char* kDomain = "ortbridge";
inline constexpr int kDomainVersion = 1;

}  // namespace ortbridge
