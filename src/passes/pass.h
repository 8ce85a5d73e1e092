// A pass is one rewrite of the graph, in its own file:
//
//   bool fuse_gelu(Graph& graph) { return rewrite(graph, pattern, replacement); }
//   const Pass kFuseGelu("fuse_gelu", Stage::fuse, fuse_gelu);
//
// A graph must be right without any of them.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge {

enum class Stage {
  // All dialects. Runs before the other stages and after each, until nothing changes.
  simplify,
  // All dialects, before definitions are expanded: finds fused operators.
  fuse,
  // Native only, after definitions are expanded: what only our kernels can do, such as packing.
  // Then all that is frozen moves to the prologue.
  native,
  // Standard and contrib only, after definitions are expanded and before primitives are.
  portable,
  // Native only: groups primitives into Pointwise nodes, and moves them into other kernels.
  pointwise,
  // For a GPU, in the places of `native` and `pointwise`.
  cuda,
  cuda_kernels,
};

struct Pass {
  // `run` says whether it changed the graph. A stage runs its passes by `order`, then by name.
  Pass(const char* name, Stage stage, std::function<bool(Graph&)> run, int order = 0);
};

// With ORTBRIDGE_DEBUG=1 in the environment, prints the graph after each pass that changed it.
void run_passes(Graph& graph, Stage stage);
void debug_print(Graph& graph, std::string_view heading);

}  // namespace ortbridge
