// The graph that lowerings build and passes rewrite. src/schema declares what a node may be.
//
// Values have no strides and are never overwritten, but by an `in_place` node.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/attributes.h"
#include "ir/size.h"
#include "schema/dtype.h"
#include "schema/target.h"

namespace ortbridge {

class Graph;
struct Node;
struct Region;

struct Type {
  DType dtype = DType::unsupported;
  Shape shape;
  bool operator==(const Type&) const = default;
};

// A handle. It is null for an optional operand that is absent.
class Value {
 public:
  Value() = default;
  explicit operator bool() const { return data_ != nullptr; }
  bool operator==(const Value&) const = default;
  bool operator<(const Value&) const = delete;  // Use `id`, or Builder::lt for the tensors.

  const Type& type() const { return data().type; }
  DType dtype() const { return type().dtype; }
  const Shape& shape() const { return type().shape; }
  int rank() const { return static_cast<int>(shape().size()); }
  // A negative axis counts from the end.
  const Size& size(int axis) const { return shape().at(axis < 0 ? axis + rank() : axis); }
  Size numel() const { return product(shape()); }

  Graph& graph() const { return *data().graph; }
  // Dense, from 0, in order of creation.
  int id() const { return data().id; }
  // Only graph inputs and outputs have names.
  const std::string& name() const { return data().name; }
  // Null for a graph input.
  Node* producer() const { return data().producer; }
  // The producer if its op is `op`, or else null.
  Node* made_by(OpName op) const;
  // Which of the producer's outputs this is.
  int index() const { return data().index; }
  // One entry for each use. Being a graph output is a use, by a node whose op is "return".
  const std::vector<Node*>& users() const { return data().users; }
  // Null unless there is exactly one use.
  Node* only_user() const { return users().size() == 1 ? users()[0] : nullptr; }
  // The same in every call: a constant, a frozen weight, or computed from those alone.
  bool frozen() const { return data().frozen; }
  // The value itself, or else the first that is no view among those that it is a view of.
  Value base() const;
  // The number in every element, if the value is one constant or a view of one.
  std::optional<double> scalar() const;

 private:
  friend class Graph;
  struct Data {
    Graph* graph;
    int id;
    Type type;
    Node* producer;
    int index;
    bool frozen;
    std::string name;
    std::vector<Node*> users;
  };
  explicit Value(Data* data) : data_(data) {}
  Data& data() const;
  Data* data_ = nullptr;
};

using Values = std::vector<Value>;

// Change `inputs` and `after` only through Graph, which keeps the lists of users right.
struct Node {
  OpName op;
  Values inputs;
  Values outputs;
  Attributes attributes;
  // Graphs that the node runs: a loop's body or two branches. They read only their own inputs.
  std::vector<std::shared_ptr<Region>> regions;
  // Values that must be computed first, though the node does not read them.
  Values after;
  // The place in the traced program that the node stands for.
  int position = 0;
  // Kept though nothing reads it, never merged, and run in order of position with other effects.
  bool effect = false;
  // Writes operand 0, after all other readers of the old contents. If the node is an effect, that
  // is a graph input or a view of one, and output 0 stands for its new contents. Otherwise it is a
  // view of a computed buffer, and output 0 is all of that: see plan/reuse.h.
  bool in_place = false;
  // Dense, from 0, in order of creation.
  int id = 0;
  bool removed = false;

  std::string name() const { return std::string(op->name); }
  bool is(OpName other) const { return op == other; }
  bool is_view() const { return op->name.starts_with("view."); }
  bool is_primitive() const { return op->name.starts_with("pointwise."); }
  bool is_fused() const { return op->name.starts_with("ortbridge."); }
  // Null if the node has no such input.
  Value input(size_t i) const { return i < inputs.size() ? inputs[i] : Value(); }
  Value output(size_t i = 0) const { return outputs.at(i); }
  std::vector<Type> output_types() const;
  // The producers of `inputs` and `after`.
  std::vector<Node*> dependencies() const;

  bool has(AttributeName name) const { return attributes.find(name) != nullptr; }
  const Attribute& attribute(AttributeName name) const;
  int64_t integer(IntegerName name) const;
  int64_t integer(IntegerName name, int64_t otherwise) const;
  double real(RealName name) const;
  double real(RealName name, double otherwise) const;
  const std::string& text(TextName name) const;
  const Integers& integers(IntegersName name) const;
  const Shape& sizes(SizesName name) const;
};

class Graph {
 public:
  explicit Graph(const Target& target);
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  const Target& target() const { return target_; }

  Value add_input(std::string name, Type type, bool frozen = false);
  const Values& inputs() const { return inputs_; }
  void add_output(Value value);
  void set_output(size_t index, Value value) { set_input(*return_, index, value); }
  void set_outputs(Values values) { set_inputs(*return_, std::move(values)); }
  const Values& outputs() const { return return_->inputs; }
  void set_name(Value value, std::string name) { value.data().name = std::move(name); }

  // A new node takes the position that was last set. There is no insertion point: the order of
  // nodes follows from their inputs.
  Node& add(OpName op, Values inputs, const std::vector<Type>& results, Attributes attributes = {});
  void set_position(int position) { position_ = position; }
  int position() const { return position_; }
  void mark_effect(Node& node);

  void set_input(Node& node, size_t index, Value value);
  void set_inputs(Node& node, Values inputs);
  void add_after(Node& node, Value value);
  // Gives all users of `old` the replacement, but for the replacement's own producer, and removes
  // what is then unused. A removed node comes back if one of its outputs is used again.
  void replace(Value old, Value replacement);
  // The same for each output that has a replacement. An effect is removed too.
  void replace(Node& node, const Values& replacements);

  // Removes unused nodes, and lists the others so that each follows its dependencies.
  std::vector<Node*> nodes();
  // Removes the unused nodes among those made since node_count() was `first`.
  void remove_unused_since(int first);
  int node_count() const { return static_cast<int>(nodes_.size()); }
  int value_count() const { return static_cast<int>(values_.size()); }

  // Says that the symbol, which depends on data, is the one element of the int64 vector `value`.
  void bind(const std::string& symbol, Value value);
  // Null if the symbol is not bound.
  Value binding(const std::string& symbol) const;
  const std::vector<std::string>& bound_symbols() const { return bound_symbols_; }
  // Lets go of the bound values, once no node has a symbolic attribute.
  void clear_bindings();

 private:
  Value make_value(Type type, Node* producer, int index, bool frozen);
  void use(Value value, Node& user);
  void release(Value value, Node& user);
  void remove_if_unused(Node* node);

  Target target_;
  std::deque<Node> nodes_;
  std::deque<Value::Data> values_;
  Values inputs_;
  std::vector<std::string> bound_symbols_;
  int position_ = 0;
  Node* return_;
  Node* bound_;
};

struct Region {
  explicit Region(const Target& target) : graph(target) {}
  Graph graph;
  // Empty until the graph is finished. Then, its nodes in the order in which they are written.
  std::vector<Node*> order;
};

std::string to_string(const Type& type);

}  // namespace ortbridge
