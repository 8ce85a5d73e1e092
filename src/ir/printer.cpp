// The graph as text, for people who debug a pass.
#include <sstream>

#include "ir/graph.h"

namespace ortbridge {
namespace {

std::string name_of(Value value) {
  if (!value) return "_";
  if (value.made_by("Constant") != nullptr && value.scalar()) {
    std::ostringstream text;
    text << *value.scalar();
    return text.str();
  }
  return "%" + (value.producer() == nullptr ? value.name() : std::to_string(value.id()));
}

void print(std::ostream& out, const std::string& text) {
  out << (text.size() > 200 ? std::to_string(text.size()) + " bytes" : '"' + text + '"');
}
void print(std::ostream& out, const Shape& shape) { out << to_string(shape); }
void print(std::ostream& out, int64_t number) { out << number; }
void print(std::ostream& out, double number) { out << number; }
template <class T>
void print(std::ostream& out, const std::vector<T>& numbers) {
  out << '[';
  for (size_t i = 0; i < numbers.size(); ++i) out << (i == 0 ? "" : ", ") << numbers[i];
  out << ']';
}

void print(std::ostream& out, const Values& values) {
  for (size_t i = 0; i < values.size(); ++i) out << (i == 0 ? "" : ", ") << name_of(values[i]);
}

}  // namespace

std::string to_string(const Type& type) {
  return std::string(name_of(type.dtype)) + to_string(type.shape);
}

std::string to_string(Graph& graph) {
  std::ostringstream out;
  for (Value input : graph.inputs()) {
    out << name_of(input) << ": " << to_string(input.type())
        << (input.frozen() ? " frozen\n" : "\n");
  }
  for (const Node* node : graph.nodes()) {
    if (node->is("Constant") && node->output().scalar()) continue;
    for (Value output : node->outputs) {
      out << name_of(output) << ": " << to_string(output.type()) << ' ';
    }
    out << "= " << node->op << '(';
    print(out, node->inputs);
    out << ')';
    for (const auto& [name, attribute] : node->attributes) {
      if (node->is("Constant")) break;
      out << ' ' << name << '=';
      std::visit([&](const auto& value) { print(out, value); }, attribute);
    }
    out << '\n';
  }
  out << "return ";
  print(out, graph.outputs());
  return out.str() + '\n';
}

}  // namespace ortbridge
