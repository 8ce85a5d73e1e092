#include "ops/definition.h"

#include <algorithm>

#include "ops/cuda/definitions.h"

namespace ortbridge {
namespace {

std::map<std::string, Definition>& definitions() {
  static std::map<std::string, Definition> by_op;
  return by_op;
}

// Nothing if a kernel runs the node.
Values defined(Builder& b, const Node& node) {
  const auto found = definitions().find(node.name());
  const Definition* definition = found != definitions().end() ? &found->second : nullptr;
  if (b.target().has_cuda_kernels()) {
    if (has_cuda_kernel(node)) return {};
    return define_for_cuda(b, node, definition != nullptr ? definition->standard : nullptr);
  }
  const bool native = b.target().has_cpu_kernels();
  if (native && (definition == nullptr || definition->has_kernel(node))) return {};
  unsupported_if(definition == nullptr, "a target without our kernels");
  if (b.target().operators == OperatorSet::contrib && definition->contrib) {
    if (Values values = definition->contrib(b, node); !values.empty()) return values;
  }
  unsupported_if(!definition->standard, native ? "this dtype" : "a target without our kernels");
  return definition->standard(b, node);
}

// Gives whether the node was replaced.
bool expand(Graph& graph, Node& node) {
  Builder b(graph);
  graph.set_position(node.position);
  Values values = defined(b, node);
  if (values.empty()) return false;
  values.resize(node.outputs.size());
  for (size_t i = 0; i < values.size(); ++i) {
    if (values[i]) {
      values[i] = conform(b, values[i], node.output(i).type(), node.name());
    } else if (!node.output(i).users().empty()) {
      throw std::logic_error("the definition of " + node.name() + " lacks an output that is used");
    }
  }
  graph.replace(node, values);
  return true;
}

}  // namespace

bool floats_are_float32(const Node& node) {
  const auto fits = [](Value v) {
    return !v || !is_float(v.dtype()) || v.dtype() == DType::float32;
  };
  return std::ranges::all_of(node.inputs, fits) && std::ranges::all_of(node.outputs, fits);
}

Define::Define(FusedName name, Definition definition) {
  definitions()[std::string(name->name)] = std::move(definition);
}

Value conform(Builder& b, Value value, const Type& type, const std::string& op) {
  if (value.type() == type) return value;
  const Shape& shape = type.shape;
  bool fits = value.rank() <= shape.size();
  for (int d = 1; fits && d <= value.rank(); ++d) {
    const Size& wanted = shape[shape.size() - d];
    const Size& given = value.size(-d);
    fits = given == 1 || given == wanted || !given.is_constant() || !wanted.is_constant();
  }
  if (!fits && (value.numel() != product(shape) || (value.numel() != 1 && value.numel() != 0))) {
    throw std::logic_error(op + " gave " + to_string(value.type()) + " for " + to_string(type));
  }
  value = b.cast(value, type.dtype);
  return fits ? b.expand(value, shape) : b.reshape(value, shape);
}

void expand_definitions(Graph& graph) {
  constexpr int kDeepestNesting = 16;
  for (int depth = 0; depth < kDeepestNesting; ++depth) {
    bool changed = false;
    // Users first, so that a definition sees which outputs are read and what its operands are.
    std::vector<Node*> nodes = graph.nodes();
    std::ranges::reverse(nodes);
    for (Node* node : nodes) {
      if (node->is_fused() && !node->removed) changed = expand(graph, *node) || changed;
    }
    if (!changed) return;
  }
  throw std::logic_error("a fused operator is defined by itself");
}

}  // namespace ortbridge
