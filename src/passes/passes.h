// The passes, in the order in which they run. Each is one rewrite, in a file of its own:
//
//   bool passes::fuse_gelu(Graph& graph) { return rewrite(graph, pattern, replacement); }
//
// It says whether it changed the graph. A graph is right without those that are `optional`.
#pragma once

#include "ir/builder.h"

namespace ortbridge::passes {

enum class Stage {
  // For all targets. Runs before the other stages and after each, until nothing changes.
  simplify,
  // For all targets, before definitions are expanded: finds fused operators.
  fuse,
  // One of these three follows the definitions. Then all that is frozen moves to the prologue.
  cpu,
  cuda,
  portable,
  // Where our kernels run: groups primitives into Pointwise nodes, and moves them into other
  // kernels.
  cpu_kernels,
  cuda_kernels,
};

// clang-format off
#define ORTBRIDGE_PASSES(X) \
  X(simplify, drop_expands, optional) \
  X(simplify, merge_views, optional) \
  X(simplify, dedupe, optional) \
  X(fuse, absorb_convolution_padding, optional) \
  X(fuse, add_into_scatter, optional) \
  X(fuse, fold_convolution_affine, optional) \
  X(fuse, fuse_attention, optional) \
  X(fuse, fuse_rms_norm, optional) \
  X(fuse, fuse_norm_affine, optional) \
  X(fuse, group_heads, optional) \
  X(fuse, fuse_sum_into_contrib_norm, optional) \
  X(fuse, drop_open_masks, optional) \
  X(fuse, fuse_int8_matmul, optional) \
  X(cpu, attend_in_cache, optional) \
  X(cpu, write_in_place, optional) \
  X(cpu, skip_padding, optional) \
  X(cpu, add_gathered_rows, optional) \
  X(cpu, drop_pool_indices, optional) \
  X(cpu, fold_scales, optional) \
  X(cpu, fuse_convolution_epilogue, optional) \
  X(cpu, keep_bfloat16, optional) \
  X(cpu, split_concat, optional) \
  X(cpu, narrow_matmuls, optional) \
  X(cpu, keep_narrow_weights, optional) \
  X(cpu, skip_roundings, optional) \
  X(cpu, fuse_norm_residual, optional) \
  X(cpu, absorb_convolution_input_scale, optional) \
  X(cpu, pack_filters, optional) \
  X(cpu, pack_weights, optional) \
  X(cpu, merge_matmuls, optional) \
  X(portable, chain_collectives, needed) \
  X(portable, fuse_gelu, optional) \
  X(cpu_kernels, fuse_pointwise, needed) \
  X(cpu_kernels, choose_order, optional) \
  X(cpu_kernels, merge_pointwise, optional) \
  X(cpu_kernels, fuse_epilogue, optional) \
  X(cpu_kernels, quantize_in_producer, optional) \
  X(cpu_kernels, fuse_expansion, optional) \
  X(cpu_kernels, fuse_projection, optional) \
  X(cpu_kernels, inline_random, needed) \
  X(cuda, shape_matmuls, optional) \
  X(cuda, split_concat, optional) \
  X(cuda_kernels, call_matmuls, needed) \
  X(cuda_kernels, cast_together, optional) \
  X(cuda_kernels, fuse_pointwise, needed) \
  X(cuda_kernels, totals_as_programs, needed) \
  X(cuda_kernels, choose_order, optional) \
  X(cuda_kernels, merge_kernels, optional) \
  X(cuda_kernels, pad_in_place, optional)
// clang-format on

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define ORTBRIDGE_DECLARE(stage, name, need) bool name(Graph& graph);
ORTBRIDGE_PASSES(ORTBRIDGE_DECLARE)
#undef ORTBRIDGE_DECLARE

// Without `optimize`, only the passes that are needed.
void run(Graph& graph, Stage stage, bool optimize);
// One pass. Throws if there is none of that name.
bool run(Graph& graph, std::string_view name);
std::vector<std::string> names();

// Prints the graph, if ORTBRIDGE_DEBUG=1 is in the environment.
void print(Graph& graph, std::string_view heading);
// The same, and with ORTBRIDGE_VERIFY=1, as in the tests, verifies it and reads its text back.
// `run` calls this after each pass that changes the graph.
void inspect(Graph& graph, std::string_view heading);

}  // namespace ortbridge::passes
