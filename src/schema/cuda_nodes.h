// How the compiler describes a node to the CUDA operators. These graphs are never stored, so none
// of this has a version.
//
// Input 0 lies on the host. It is a view table (view_table.h) with two more kinds of entry:
//   kPositions, rank, offset, sizes..., strides...   an int64 operand with no memory, whose
//                                                    elements are their own offsets
//   kNumbers, numbers...                             ends the table; the operator reads the rest
#pragma once

#include <cstdint>
#include <string_view>

namespace ortbridge {

inline constexpr const char* kCudaDomain = "ortbridge.cuda";

inline constexpr int64_t kPositions = -3;
inline constexpr int64_t kNumbers = -4;

// Whether a statement of a program (ort_ops/cuda/codegen/kernel_spec.h) reduces.
constexpr bool is_reduction(std::string_view op) {
  return op == "sum" || op == "prod" || op == "amax" || op == "amin" || op == "argmax" ||
         op == "argmin" || op == "mean" || op == "deviations";
}

// How many tensors one CastAll node may take. Their addresses must fit a kernel's 4 KB of
// parameters.
inline constexpr int kMostCasts = 96;

// Into how many rows a program's `partial` result is summed: enough to fill the largest GPU.
inline constexpr int64_t kPartialRows = 1024;
// Such a program's rows must fit a block's registers.
inline constexpr int64_t kLongestPartialRow = 8192;

// The numbers of a Torch node: the count of arguments, one of these for each, the count of results,
// and one of these for each. The tensors are the node's operands and outputs, in order.
enum class Boxed : int64_t {
  // Arguments.
  none,
  some,       // Then the value of an optional argument.
  list,       // Then a count, and so many arguments.
  number,     // Then the bits of an integer, a bool or a double.
  text,       // Then a count, and so many characters.
  dtype,      // Then a DType.
  undefined,  // The tensor that stands for None where the schema has no optional.
  strided,    // An operand as it lies.
  // Arguments and results. `laid_out` is followed by a result's dtype, the rank, the order of axes
  // in which the node sees the tensor, and then, in that order, an argument's strides or a result's
  // sizes.
  laid_out,
  // A tensor that only PyTorch reads. The node sees one byte, whose address is the tensor's handle.
  handle,
  // Results that nobody reads.
  unused_tensor,
  unused_number,
};

}  // namespace ortbridge
