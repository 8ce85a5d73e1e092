// Writes the CUDA C++ of a program for one tiling.
#pragma once

#include "ort_ops/cuda/codegen/tiling.h"

namespace ortbridge::cuda {

// Its parameters are 8 bytes each: each operand's address or first position, the address of the
// splits' results, and `numbers`.
struct KernelSource {
  std::string name;
  std::string text;
  std::vector<int64_t> numbers;
};

// No reduction's state is larger.
inline constexpr int64_t kAccumulatorBytes = 24;

// The text that comes before any kernel's.
const std::string& prelude();

enum class Role {
  whole,
  // Walks its share, and leaves each reduction's state.
  split,
  // Merges those states, and writes the totals.
  finish
};

// With `sizes_vary`, sizes and strides are parameters, so that other sizes get the same text.
KernelSource write_kernel(const KernelSpec& program, const Tiling& tiling,
                          std::span<const Operand> operands, Role role, bool sizes_vary);

// How a dtype is spelled in a kernel.
std::string type_name(DType dtype);

}  // namespace ortbridge::cuda
