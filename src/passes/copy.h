#pragma once

#include "ir/builder.h"

namespace ortbridge {

// A buffer of its own with the elements of `x`, which may be any view. For a target with our
// kernels.
Value dense_copy(Builder& b, Value x);
// Whether dense_copy made the node.
bool is_copy(const Node& node);

// Says that the graph's outputs from `first` on may have any strides.
void allow_any_strides(Graph& graph, size_t first);
// Whether `reader` needs `view` copied unless it is dense. Only our own kernels take strides, and
// those of PyTorch's that multiply matrices.
bool needs_dense(const Node& reader, Value view);

// If the node is a scatter, the operator that does the same to its first operand's own memory.
std::optional<FusedName> scatter_in_place(const Node& node);

}  // namespace ortbridge
