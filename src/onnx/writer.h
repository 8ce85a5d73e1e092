// Writes a finished graph as an ONNX model.
#pragma once

#include "ir/graph.h"

namespace ortbridge::onnx {

// Before this one, shape inference for a pool with `ceil_mode` is wrong.
inline constexpr int kOpset = 22;

struct WriterSettings {
  // Without the shapes of inner values, ONNX Runtime frees each as soon as it is dead. With them,
  // it holds a buffer until a value of the same shape comes.
  bool inner_shapes = true;
};

// `order` lists the graph's nodes, none of them a view, a primitive or "sizes". Inputs that nothing
// reads are written too unless they have no name.
std::string write_model(const Graph& graph, const std::vector<Node*>& order,
                        const WriterSettings& settings);

// The name that a value has in the model.
std::string name_in_model(Value value);

}  // namespace ortbridge::onnx
