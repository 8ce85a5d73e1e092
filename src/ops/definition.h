// What a fused operator means in other operators:
//
//   const Define kSoftmax("Softmax", {.standard = softmax_in_onnx});
//
// The definition is what other providers and exported files get, and what the CPU gets for a dtype
// that the kernel lacks.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge {

// Gives one value for each of the node's outputs, null for an unused one. Each is then cast and
// broadcast to the output's type. It may use primitives, views and other fused operators, and may
// throw Unsupported.
using Expansion = std::function<Values(Builder&, const Node&)>;

// Whether each floating operand and result is float32.
bool floats_are_float32(const Node& node);
inline bool gives_float32(const Node& node) { return node.output().dtype() == DType::float32; }
inline bool always(const Node& /*node*/) { return true; }
inline bool never(const Node& /*node*/) { return false; }

struct Definition {
  // May be absent only if the operator appears only on the CPU.
  Expansion standard;
  // Optional: with com.microsoft operators. It gives no values where `standard` should serve.
  Expansion contrib;
  // Whether our kernel runs this node. An operator that is only a definition says `never`.
  std::function<bool(const Node&)> has_kernel = floats_are_float32;
};

struct Define {
  Define(FusedName name, Definition definition);
};

// Casts and broadcasts `value` to `type`. Throws, blaming `op`, if the shapes cannot agree.
Value conform(Builder& b, Value value, const Type& type, const std::string& op);

// Replaces each fused operator that has no kernel in the graph's target by its definition.
void expand_definitions(Graph& graph);
// Replaces each primitive by ONNX operators that give PyTorch's answer.
void expand_primitives(Graph& graph);

}  // namespace ortbridge
