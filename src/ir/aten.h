// PyTorch's graph as it crosses from Python: flat, with arguments named as in each schema.
#pragma once

#include "ir/graph.h"

namespace ortbridge::aten {

struct Graph;

struct ValueId {
  int index;
};

// None, a bool, an integer (which may be symbolic), a float, text, a dtype, a tensor, or a list.
// Devices, layouts and memory formats are text, such as "cpu" and "torch.channels_last".
struct Argument {
  std::variant<std::monostate, bool, Size, double, std::string, DType, ValueId,
               std::vector<Argument>>
      held;
};

// The type of a value that `is_handle`.
inline const Type kHandleType{DType::uint8, {}};

struct Variable {
  // A Python float that varies is a `tensor` of rank 0. `other` cannot enter ONNX Runtime.
  enum class Kind { tensor, integer, other } kind = Kind::other;
  Type type;
  // The layout that eager PyTorch gives the tensor.
  Shape strides;
  Size offset;
  // The same, unless the tensor is a saved activation whose order our forward graph chose.
  Shape traced_strides;
  // It passes from one of PyTorch's kernels to another unread, and may be of any dtype, shape or
  // device, as the state of attention's dropout is.
  bool is_handle = false;
  Size integer;
  // For `other`: what it is, such as "complex64".
  std::string description;
  std::string name;
  bool frozen = false;
  // Null for a graph input.
  std::optional<int> producer;
};

struct Node {
  enum class Kind {
    operation,
    // Its results share memory with its first tensor argument.
    view,
    // Arithmetic on symbolic sizes, which its result's expression already holds.
    size,
    // Arithmetic on Python numbers that is left to Python, and is no fallback.
    python,
  } kind = Kind::operation;
  // Such as "aten.add.Tensor".
  std::string op;
  std::vector<std::pair<std::string, Argument>> arguments;
  // All values that PyTorch would read to run the node.
  std::vector<int> uses;
  // A result that is None has the index -1.
  std::vector<int> results;
  // The user's line, such as "model.py:41, in forward".
  std::string location;
  // Why PyTorch must run the node, if Python already knows. Completes "aten.x ...".
  std::string refusal;
  // Has an effect or writes memory, so nothing moves across it.
  bool barrier = false;
  // Only for a graph on a GPU, which may call the operator. Types are such as "Optional[Tensor]".
  struct Schema {
    std::vector<std::string> parameters, returns;
    bool draws_numbers = false;
  } schema;
  // The functions of control flow, in the order of its arguments. They have this graph's symbols.
  std::vector<std::shared_ptr<const Graph>> branches;
};

struct Graph {
  std::vector<Variable> values;
  std::vector<Node> nodes;
  std::vector<int> inputs;
  // -1 is an output that Python fills in, such as None.
  std::vector<int> outputs;
  // What a Python float counts as: torch.get_default_dtype().
  DType default_float = DType::float32;
  // Outputs from this one on are read only by our backward graph, so any strides will do.
  size_t first_saved_output = std::numeric_limits<size_t>::max();
};

}  // namespace ortbridge::aten
