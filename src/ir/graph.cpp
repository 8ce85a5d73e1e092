#include "ir/graph.h"

#include <algorithm>
#include <stdexcept>

#include "ir/constant.h"

namespace ortbridge {
namespace {

template <class T>
const T& typed(const Node& node, AttributeName name) {
  const T* value = std::get_if<T>(&node.attribute(name));
  if (value == nullptr) {
    throw std::logic_error(node.name() + "'s attribute " + name.c_str() + " has another type");
  }
  return *value;
}

std::vector<std::string> symbols_in(const std::vector<Type>& types, const Attributes& attributes) {
  std::vector<std::string> symbols;
  const auto collect = [&](const Shape& shape) {
    for (const Size& size : shape) size.collect_symbols(symbols);
  };
  for (const Type& type : types) collect(type.shape);
  for (const auto& [name, attribute] : attributes) {
    if (const auto* shape = std::get_if<Shape>(&attribute)) collect(*shape);
  }
  return symbols;
}

}  // namespace

std::string to_string(const Type& type) {
  return std::string(name_of(type.dtype)) + to_string(type.shape);
}

Value::Data& Value::data() const {
  if (data_ == nullptr) throw std::logic_error("an absent operand was used");
  return *data_;
}

Node* Value::made_by(OpName op) const {
  return data_ != nullptr && producer() != nullptr && producer()->is(op) ? producer() : nullptr;
}

Value Value::base() const {
  Value source = *this;
  while (source.producer() != nullptr && source.producer()->is_view()) {
    source = source.producer()->input(0);
  }
  return source;
}

std::optional<double> Value::scalar() const {
  const Value source = base();
  const Node* constant = source.made_by("Constant");
  if (constant == nullptr || source.numel() != 1) return std::nullopt;
  return decode_real(constant->text("bytes"), dtype());
}

std::vector<Type> Node::output_types() const {
  std::vector<Type> types;
  for (Value value : outputs) types.push_back(value.type());
  return types;
}

std::vector<Node*> Node::dependencies() const {
  std::vector<Node*> found;
  for (const Values* values : {&inputs, &after}) {
    for (Value value : *values) {
      if (value && value.producer() != nullptr) found.push_back(value.producer());
    }
  }
  return found;
}

const Attribute& Node::attribute(AttributeName name) const {
  const Attribute* found = attributes.find(name);
  if (found == nullptr) {
    throw std::logic_error(this->name() + " has no attribute " + name.c_str());
  }
  return *found;
}

int64_t Node::integer(IntegerName name) const { return typed<int64_t>(*this, name); }
int64_t Node::integer(IntegerName name, int64_t otherwise) const {
  return has(name) ? integer(name) : otherwise;
}
double Node::real(RealName name) const { return typed<double>(*this, name); }
double Node::real(RealName name, double otherwise) const {
  return has(name) ? real(name) : otherwise;
}
const std::string& Node::text(TextName name) const { return typed<std::string>(*this, name); }
const Integers& Node::integers(IntegersName name) const { return typed<Integers>(*this, name); }
const Shape& Node::sizes(SizesName name) const { return typed<Shape>(*this, name); }

Graph::Graph(const Target& target)
    : target_(target), return_(&add("return", {}, {})), bound_(&add("return", {}, {})) {}

Value Graph::make_value(Type type, Node* producer, int index, bool frozen) {
  values_.push_back({this, value_count(), std::move(type), producer, index, frozen, {}, {}});
  return Value(&values_.back());
}

Value Graph::add_input(std::string name, Type type, bool frozen) {
  const Value value = make_value(std::move(type), nullptr, 0, frozen);
  set_name(value, std::move(name));
  return inputs_.emplace_back(value);
}

void Graph::add_output(Value value) {
  return_->inputs.push_back(value);
  use(value, *return_);
}

Node& Graph::add(OpName op, Values inputs, const std::vector<Type>& results,
                 Attributes attributes) {
  const std::vector<std::string> symbols = symbols_in(results, attributes);
  Node& node = nodes_.emplace_back(
      Node{.op = op, .inputs = std::move(inputs), .attributes = std::move(attributes)});
  node.id = node_count() - 1;
  node.position = position_;
  bool frozen = symbols.empty();
  for (Value input : node.inputs) {
    use(input, node);
    frozen = frozen && (!input || input.frozen());
  }
  for (const Type& type : results) {
    node.outputs.push_back(make_value(type, &node, static_cast<int>(node.outputs.size()), frozen));
  }
  // These read their sizes only at the very end, but the order must hold from the start.
  if (node.is_view() || node.is("sizes")) {
    for (const std::string& symbol : symbols) {
      if (const Value source = binding(symbol)) add_after(node, source);
    }
  }
  return node;
}

void Graph::mark_effect(Node& node) {
  node.effect = true;
  for (Value output : node.outputs) output.data().frozen = false;
}

void Graph::use(Value value, Node& user) {
  std::vector<std::pair<Value, Node*>> pending{{value, &user}};
  while (!pending.empty()) {
    const auto [used, by] = pending.back();
    pending.pop_back();
    if (!used) continue;
    if (&used.graph() != this)
      throw std::logic_error(by->name() + " reads a value of another graph");
    used.data().users.push_back(by);
    Node* producer = used.producer();
    if (producer == nullptr || !producer->removed) continue;
    producer->removed = false;
    for (Value input : producer->inputs) pending.emplace_back(input, producer);
    for (Value earlier : producer->after) pending.emplace_back(earlier, producer);
  }
}

void Graph::release(Value value, Node& user) {
  if (!value) return;
  std::vector<Node*>& users = value.data().users;
  const auto found = std::find(users.rbegin(), users.rend(), &user);
  if (found != users.rend()) users.erase(std::next(found).base());
}

void Graph::remove_if_unused(Node* first) {
  for (std::vector<Node*> pending{first}; !pending.empty();) {
    Node* node = pending.back();
    pending.pop_back();
    if (node == nullptr || node->removed || node->effect || node->is("return") ||
        std::ranges::any_of(node->outputs, [](Value v) { return !v.users().empty(); })) {
      continue;
    }
    node->removed = true;
    for (Value input : node->inputs) release(input, *node);
    for (Value earlier : node->after) release(earlier, *node);
    for (Node* dependency : node->dependencies()) pending.push_back(dependency);
  }
}

void Graph::set_input(Node& node, size_t index, Value value) {
  if (index >= node.inputs.size()) node.inputs.resize(index + 1);
  const Value old = std::exchange(node.inputs[index], value);
  if (node.removed) return;
  use(value, node);
  release(old, node);
  if (old) remove_if_unused(old.producer());
}

void Graph::set_inputs(Node& node, Values inputs) {
  const Values old = std::exchange(node.inputs, std::move(inputs));
  if (node.removed) return;
  for (Value value : node.inputs) use(value, node);
  for (Value value : old) release(value, node);
  for (Value value : old) remove_if_unused(value ? value.producer() : nullptr);
}

void Graph::add_after(Node& node, Value value) {
  node.after.push_back(value);
  use(value, node);
}

void Graph::replace(Value old, Value replacement) {
  if (old == replacement) return;
  if (old.dtype() != replacement.dtype() || old.rank() != replacement.rank() ||
      (is_constant(old.shape()) && is_constant(replacement.shape()) &&
       old.shape() != replacement.shape())) {
    throw std::logic_error("a value of type " + to_string(old.type()) + " is replaced by " +
                           to_string(replacement.type()) + " from " +
                           (replacement.producer() ? replacement.producer()->name() : "an input"));
  }
  for (Node* user : std::exchange(old.data().users, {})) {
    if (user == replacement.producer()) {
      old.data().users.push_back(user);
      continue;
    }
    auto slot = std::ranges::find(user->inputs, old);
    if (slot == user->inputs.end()) slot = std::ranges::find(user->after, old);
    *slot = replacement;
    use(replacement, *user);
  }
  remove_if_unused(old.producer());
}

void Graph::replace(Node& node, const Values& replacements) {
  for (size_t i = 0; i < std::min(replacements.size(), node.outputs.size()); ++i) {
    if (replacements[i]) replace(node.outputs[i], replacements[i]);
  }
  node.effect = false;
  remove_if_unused(&node);
}

void Graph::remove_unused_since(int first) {
  for (int i = node_count() - 1; i >= first; --i) remove_if_unused(&nodes_[i]);
}

std::vector<Node*> Graph::nodes() {
  remove_unused_since(0);
  std::vector<Node*> roots;
  for (Node& node : nodes_) {
    if (!node.removed && !node.is("return")) roots.push_back(&node);
  }
  std::ranges::stable_sort(roots, {}, &Node::position);

  enum State : char { unseen, open, listed };
  std::vector<State> states(nodes_.size(), unseen);
  std::vector<Node*> order;
  std::vector<Node*> stack(roots.rbegin(), roots.rend());
  while (!stack.empty()) {
    Node* node = stack.back();
    State& state = states[node->id];
    if (state != unseen) {
      if (std::exchange(state, listed) == open) order.push_back(node);
      stack.pop_back();
      continue;
    }
    state = open;
    for (Node* dependency : node->dependencies()) {
      if (states[dependency->id] == open)
        throw std::logic_error("a cycle runs through " + node->name());
      if (states[dependency->id] == unseen) stack.push_back(dependency);
    }
  }
  return order;
}

void Graph::bind(const std::string& symbol, Value value) {
  bound_symbols_.push_back(symbol);
  set_input(*bound_, bound_->inputs.size(), value);
}

Value Graph::binding(const std::string& symbol) const {
  const auto found = std::ranges::find(bound_symbols_, symbol);
  return found == bound_symbols_.end() ? Value() : bound_->input(found - bound_symbols_.begin());
}

void Graph::clear_bindings() {
  bound_symbols_.clear();
  set_inputs(*bound_, {});
}

}  // namespace ortbridge
