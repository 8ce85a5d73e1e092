#include <algorithm>
#include <charconv>
#include <iomanip>
#include <sstream>
#include <unordered_map>

#include "ir/constant.h"
#include "ir/text.h"

namespace ortbridge {
namespace {

std::string text_of(int64_t number) { return std::to_string(number); }
std::string text_of(const Shape& shape) {
  std::string text;
  for (const Size& size : shape) text += (text.empty() ? "" : ", ") + to_text(size);
  return '[' + text + ']';
}
std::string text_of(const Type& type) {
  return std::string(name_of(type.dtype)) + text_of(type.shape);
}
std::string text_of(const Integers& numbers) { return text_of(shape_of(numbers)); }
std::string text_of(const std::string& text) {
  return (std::ostringstream() << std::quoted(text)).str();
}

// The fewest digits that give the number back.
std::string text_of(std::floating_point auto number) {
  char digits[32];
  return {digits, std::to_chars(digits, std::end(digits), number).ptr};
}

bool is_word(const std::string& name) {
  const auto is_inner = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  return !name.empty() && std::isdigit(static_cast<unsigned char>(name[0])) == 0 &&
         std::ranges::all_of(name, is_inner);
}

std::string symbol_text(const std::string& name) { return is_word(name) ? name : text_of(name); }

std::string text_of(const Size::Atom& atom) {
  if (atom.kind == Size::Atom::Kind::symbol) return symbol_text(atom.text);
  return atom.text.substr(0, atom.text.find('(') + 1) + to_text(atom.left) + ", " +
         to_text(atom.right) + ')';
}

class Printer {
 public:
  Printer(Graph& graph, size_t most_elements, std::string indent)
      : graph_(graph), most_elements_(most_elements), indent_(std::move(indent)) {}

  std::string text() {
    for (Value input : graph_.inputs()) {
      line("input " + define(input) + (input.frozen() ? " frozen" : ""));
    }
    for (const Node* node : graph_.nodes()) {
      if (!node->is("Constant")) print(*node);
    }
    for (const std::string& symbol : graph_.bound_symbols()) {
      line("bind " + symbol_text(symbol) + " = " + use(graph_.binding(symbol)));
    }
    line(graph_.outputs().empty() ? "return" : "return " + list(graph_.outputs()));

    const std::string body = std::exchange(text_, {});
    const auto& [device, operators, features] = graph_.target();
    constexpr const char* kSets[] = {" standard", " contrib", " native"};
    line(std::string(device == Device::cpu ? "target cpu" : "target cuda") +
         kSets[static_cast<int>(operators)] + (features.bfloat16_matmuls ? " bfloat16" : ""));
    for (const auto& [symbol, lowest] : symbols_) {
      if (lowest != Size::kUnbounded)
        line("symbol " + symbol_text(symbol) + " >= " + text_of(lowest));
    }
    return text_ + body;
  }

 private:
  void line(const std::string& text) { text_ += indent_ + text + '\n'; }

  void note_symbols(const Size& size) {
    for (const Size::Term& term : size.terms()) {
      for (const auto& atom : term.factors) {
        if (atom->kind == Size::Atom::Kind::symbol) {
          int64_t& lowest = symbols_.try_emplace(atom->text, atom->lowest).first->second;
          lowest = std::min(lowest, atom->lowest);
        }
        note_symbols(atom->left);
        note_symbols(atom->right);
      }
    }
  }

  // An input keeps its name if that is a word. Other values are numbered as they come.
  std::string define(Value value) {
    const std::string& own = value.name();
    const bool keeps = value.producer() == nullptr && is_word(own);
    for (const Size& size : value.shape()) note_symbols(size);
    std::string& name = names_[value.id()] = "%";
    name += keeps ? own : std::to_string(count_++);
    return name + ": " + text_of(value.type());
  }

  std::string use(Value value) const {
    if (!value) return "_";
    const Node* constant = value.made_by("Constant");
    if (constant == nullptr) return names_.at(value.id());
    const DType dtype = value.dtype();
    std::string_view bytes = constant->text("bytes");
    std::string text = text_of(value.type()) + '{';
    for (size_t i = 0; !bytes.empty(); ++i, bytes.remove_prefix(size_of(dtype))) {
      if (i > 0) text += ", ";
      if (i == most_elements_) return text + "...}";
      text += !is_float(dtype)          ? text_of(decode_integer(bytes, dtype))
              : dtype == DType::float64 ? text_of(decode_real(bytes, dtype))
                                        : text_of(static_cast<float>(decode_real(bytes, dtype)));
    }
    return text + '}';
  }

  std::string list(const Values& values) const {
    std::string text;
    for (Value value : values) text += (text.empty() ? "" : ", ") + use(value);
    return text;
  }

  void print(const Node& node) {
    std::string text;
    for (Value output : node.outputs) text += (text.empty() ? "" : ", ") + define(output);
    text += " = " + node.name() + '(' + list(node.inputs) + ')';
    for (const auto& [name, attribute] : node.attributes) {
      text += ' ' + std::string(name) + '=';
      text += std::visit([](const auto& value) { return text_of(value); }, attribute);
      if (const auto* sizes = std::get_if<Shape>(&attribute)) {
        for (const Size& size : *sizes) note_symbols(size);
      }
    }
    if (node.effect) text += " effect";
    if (node.in_place) text += " in_place";
    if (!node.after.empty()) text += " after(" + list(node.after) + ')';
    for (const auto& region : node.regions) {
      text +=
          " {\n" + Printer(region->graph, most_elements_, indent_ + "  ").text() + indent_ + '}';
    }
    line(text);
  }

  Graph& graph_;
  size_t most_elements_;
  std::string indent_, text_;
  std::unordered_map<int, std::string> names_;
  int count_ = 0;
  std::map<std::string, int64_t> symbols_;
};

}  // namespace

std::string to_text(const Size& size) {
  std::string text;
  const auto add = [&](const std::string& part) {
    text += (text.empty() || part[0] == '-' ? "" : "+") + part;
  };
  for (const Size::Term& term : size.terms()) {
    std::string part = term.coefficient == 1 ? "" : text_of(term.coefficient);
    for (const auto& atom : term.factors) part += (part.empty() ? "" : "*") + text_of(*atom);
    add(part);
  }
  if (text.empty() || size.constant_part() != 0) add(text_of(size.constant_part()));
  return text;
}

std::string to_string(Graph& graph, size_t most_elements) {
  return Printer(graph, most_elements, "").text();
}

}  // namespace ortbridge
