// Writes a finished graph as an ONNX model.
#pragma once

#include "ir/graph.h"

namespace ortbridge::onnx {

struct WriterSettings {
  // Without the shapes of inner values, ONNX Runtime frees each as soon as it is dead. With them,
  // it holds a buffer until a value of the same shape comes.
  bool inner_shapes = true;
  // What symbols are called in the model, where that is not their own name.
  std::map<std::string, std::string> size_names;
};

// `order` lists the graph's nodes, none of them a view, a primitive or "sizes". Inputs that nothing
// reads are written too unless they have no name.
std::string write_model(const Graph& graph, const std::vector<Node*>& order,
                        const WriterSettings& settings);

// A graph input that the model holds, as an initializer.
struct StoredTensor {
  Value value;
  // Where its bytes are in the external file, if they are not in the model.
  std::optional<uint64_t> offset;
};

// The model, for a caller who has the tensors' bytes and need not copy them: it is the first piece,
// and then for each tensor another piece, followed by the tensor's bytes unless they are external.
std::vector<std::string> write_model_in_pieces(const Graph& graph, const std::vector<Node*>& order,
                                               const WriterSettings& settings,
                                               const std::vector<StoredTensor>& stored,
                                               const std::string& external_file);

using AnyAttribute = std::variant<int64_t, double, std::string, Integers, std::vector<double>,
                                  std::vector<std::string>>;
// As fields of a NodeProto. A Custom node holds them in hexadecimal.
std::string encode_attributes(const std::map<std::string, AnyAttribute>& attributes);

uint64_t byte_count(const Type& type);

}  // namespace ortbridge::onnx
