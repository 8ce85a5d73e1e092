// The fused operators on a GPU. Few have a kernel there. The others are written in primitives and
// Totals, which the passes fuse with all that stands around them.
#pragma once

#include "ops/definition.h"

namespace ortbridge {

// Total(x) {axes, kinds} has an output for each of the reductions that `kinds` names, as
// ort_ops/cuda/codegen/kernel_spec.h does.
inline constexpr OpName kTotalOp = "ortbridge.Total";
// Matmul(left, right, bias) multiplies matrices, or equally many of them, in their own dtype. The
// result may be float32 instead.
inline constexpr OpName kMatmulOp = "ortbridge.Matmul";

bool has_cuda_kernel(const Node& node);
// Throws Unsupported if PyTorch's own kernel should do the work.
Values define_for_cuda(Builder& b, const Node& node, const Expansion& standard);
// Throws Unsupported unless only our CUDA operators are needed to run the lowering of `op`.
void require_cuda_kernels(Graph& graph, std::string_view op);

// Whether the value is a range of integers or one size, which a kernel works out and never reads.
bool is_positions(Value value);

}  // namespace ortbridge
