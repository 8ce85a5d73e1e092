#include "ir/verifier.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <unordered_map>

#include "ir/builder.h"

namespace ortbridge {
namespace {

void require(bool holds, const Node& node, const std::string& rule) {
  if (holds) return;
  std::string types;
  for (Value input : node.inputs) {
    types += (types.empty() ? "" : ", ") + (input ? to_string(input.type()) : "_");
  }
  throw std::logic_error(node.name() + "(" + types + "): " + rule);
}

// Symbolic sizes may be equal for reasons that the graph does not know.
bool may_be_equal(const Size& a, const Size& b) {
  return a == b || !a.is_constant() || !b.is_constant();
}
bool may_be_equal(const Shape& a, const Shape& b) {
  return std::ranges::equal(a, b, [](const Size& x, const Size& y) { return may_be_equal(x, y); });
}

bool may_broadcast(const Shape& from, const Shape& to) {
  const auto fits = [](const Size& a, const Size& b) { return a == 1 || may_be_equal(a, b); };
  return from.size() <= to.size() && std::equal(from.rbegin(), from.rend(), to.rbegin(), fits);
}

void check_places(const Node& node, const Values& values, std::string_view declared,
                  const char* role) {
  std::istringstream names{std::string(declared)};
  size_t place = 0;
  for (std::string name; names >> name; ++place) {
    if (name.ends_with("...")) return;
    require(name.ends_with('?') || (place < values.size() && values[place]), node,
            std::string("the ") + role + " " + name + " is missing");
  }
  require(values.size() <= place, node, std::string("it has too many ") + role + "s");
}

void check_declaration(const Node& node) {
  check_places(node, node.inputs, node.op->operands, "operand");
  check_places(node, node.outputs, node.op->results, "result");
  for (const auto& [name, value] : node.attributes) {
    const schema::Attribute* declared = node.op->attribute(name);
    if (declared == nullptr) declared = schema::kAnyNode.attribute(name);
    require(declared != nullptr, node, "it has no attribute " + std::string(name));
    require(value.index() == static_cast<size_t>(declared->kind), node,
            "the attribute " + std::string(name) + " is of another kind");
  }
  require(node.in_place == (node.op->home == schema::cpu_in_place), node,
          "in_place must be as it is declared");
}

void check_view(const Node& node) {
  const Value x = node.input(0), y = node.output();
  require(x.dtype() == y.dtype(), node, "a view keeps its dtype");
  bool fits = true;
  if (node.is("view.transpose")) {
    const Integers& perm = node.integers("perm");
    const auto appears_once = [&](int64_t axis) {
      return axis >= 0 && axis < x.rank() && std::ranges::count(perm, axis) == 1;
    };
    fits = perm.size() == x.rank() && std::ranges::all_of(perm, appears_once) &&
           may_be_equal(permuted(x.shape(), perm), y.shape());
  } else if (node.is("view.reshape")) {
    fits = may_be_equal(x.numel(), y.numel());
  } else if (node.is("view.expand")) {
    fits = may_broadcast(x.shape(), y.shape());
  } else if (node.is("view.slice")) {
    const auto axis = static_cast<int>(node.integer("axis"));
    fits = x.rank() == y.rank() && axis >= 0 && axis < x.rank();
    fits = fits && (y.size(axis) == 0 || !is_constant({y.size(axis), x.size(axis)}) ||
                    !(node.sizes("start")[0] + (y.size(axis) - 1) * node.integer("step"))
                         .at_least(x.size(axis)));
  } else {
    fits = node.sizes("strides").size() == y.rank();
  }
  require(fits, node, "it cannot give " + to_string(y.type()));
}

void check_primitive(const Node& node) {
  const Value last = node.inputs.back();
  for (Value input : node.inputs) {
    require(may_broadcast(input.shape(), node.output().shape()), node,
            "it cannot give " + to_string(node.output().type()));
  }
  if (node.op->operands.ends_with("...")) return;
  const bool chooses = node.is("pointwise.where");
  require(!chooses || node.input(0).dtype() == DType::boolean, node, "the condition must be bool");
  require(node.input(chooses ? 1 : 0).dtype() == last.dtype(), node, "operands must share a dtype");
}

// ONNX's Loop takes a count, a condition and the state. Its body takes an index, the condition and
// the state, and gives the condition and then one value for each result.
void check_loop(const Node& node) {
  const Graph& body = node.regions[0]->graph;
  require(body.inputs().size() == node.inputs.size() &&
              body.outputs().size() == node.outputs.size() + 1,
          node, "the body must have an input for each operand, and an output for each result");
}

void check_scan(const Node& node) {
  const Graph& body = node.regions[0]->graph;
  require(
      body.inputs().size() == node.inputs.size() && body.outputs().size() == node.outputs.size(),
      node, "the body must have an input for each operand, and an output for each result");
}

void check_branches(const Node& node) {
  require(node.input(0).type() == Type{DType::boolean, {}}, node, "the condition must be bool[]");
  const Values operands(node.inputs.begin() + 1, node.inputs.end());
  const auto fits = [](Value a, Value b) {
    return a && b && a.dtype() == b.dtype() && may_be_equal(a.shape(), b.shape());
  };
  for (const auto& region : node.regions) {
    require(std::ranges::equal(region->graph.inputs(), operands, fits), node,
            "a branch must have an input of each operand's type");
    require(std::ranges::equal(region->graph.outputs(), node.outputs, fits), node,
            "a branch must have an output of each result's type");
  }
  const size_t symbols = node.has("symbols") ? node.sizes("symbols").size() : 0;
  const auto is_number = [](Value x) { return x.type() == Type{DType::int64, {}}; };
  require(symbols <= operands.size() &&
              std::all_of(operands.end() - static_cast<int>(symbols), operands.end(), is_number),
          node, "each symbol needs an operand that is int64[]");
}

void check_regions(const Node& node) {
  const size_t count = node.is("If") ? 2 : node.is("Loop") || node.is("Scan") ? 1 : 0;
  require(node.regions.size() == count, node,
          "If has two regions, Loop and Scan one, and others none");
  if (node.is("Loop")) check_loop(node);
  if (node.is("Scan")) check_scan(node);
  if (node.is("If")) check_branches(node);
  for (const auto& region : node.regions) {
    if (!region->order.empty()) continue;
    verify(region->graph);
    require(node.is("Loop") || node.effect ||
                std::ranges::none_of(region->graph.nodes(), &Node::effect),
            node, "it must be an effect, as a branch has one");
  }
}

}  // namespace

void verify(Graph& graph) {
  // For each value, its uses less the entries in its list of users.
  std::unordered_map<int, int> unlisted;
  const std::vector<Node*> nodes = graph.nodes();  // This throws on a cycle.
  for (const Node* node : nodes) {
    check_declaration(*node);
    check_regions(*node);
    if (node->is_view()) check_view(*node);
    if (node->is_primitive()) check_primitive(*node);
    if (node->is("Constant")) {
      const Value tensor = node->output();
      require(tensor.numel() * static_cast<int64_t>(size_of(tensor.dtype())) ==
                  std::ssize(node->text("bytes")),
              *node, "its bytes do not fill " + to_string(tensor.type()));
    }
    if (node->in_place && node->effect) {
      const Node* source = node->input(0).base().producer();
      require(source == nullptr || source->in_place, *node, "an effect may write only an input");
    }
    for (const Values* values : {&node->inputs, &node->after}) {
      for (Value value : *values) {
        if (!value) continue;
        require(value.producer() == nullptr || !value.producer()->removed, *node,
                "it reads a removed node");
        ++unlisted[value.id()];
      }
    }
  }
  for (const Node* node : nodes) {
    for (Value output : node->outputs) {
      for (const Node* user : output.users()) unlisted[output.id()] -= user->is("return") ? 0 : 1;
      require(unlisted[output.id()] == 0, *node, "its list of users is out of date");
    }
  }
}

}  // namespace ortbridge
