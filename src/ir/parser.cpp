#include <algorithm>
#include <stdexcept>

#include "ir/builder.h"
#include "ir/constant.h"
#include "ir/text.h"
#include "schema/numbers.h"

namespace ortbridge {
namespace {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : all_(text), rest_(text) {}

  [[noreturn]] void fail(const std::string& message) const {
    const auto line = std::count(all_.begin(), rest_.begin(), '\n') + 1;
    throw std::invalid_argument("line " + std::to_string(line) + ": " + message);
  }

  // The next character but a space, or 0 at the end.
  char peek() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size()));
    return rest_.empty() ? '\0' : rest_[0];
  }
  bool take(char mark) {
    if (peek() != mark) return false;
    rest_.remove_prefix(1);
    return true;
  }
  void expect(char mark) {
    if (!take(mark))
      fail(mark == '\n' ? "expected the end of the line" : std::string("expected ") + mark);
  }
  void skip_lines() {
    while (take('\n')) {
    }
  }

  std::string word() {
    peek();
    const auto is_inner = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '.';
    };
    const std::string found(rest_.begin(), std::ranges::find_if_not(rest_, is_inner));
    if (found.empty()) fail("expected a word");
    rest_.remove_prefix(found.size());
    return found;
  }

  template <class T>
  T number() {
    peek();
    T value{};
    const size_t length = read_number(rest_, value);
    if (length == 0) fail("expected a number");
    rest_.remove_prefix(length);
    return value;
  }

  std::string quoted() {
    expect('"');
    std::string text;
    for (; !rest_.starts_with('"'); rest_.remove_prefix(1)) {
      if (rest_.starts_with('\\')) rest_.remove_prefix(1);
      if (rest_.empty()) fail("a quotation does not end");
      text += rest_[0];
    }
    rest_.remove_prefix(1);
    return text;
  }

  std::string symbol() { return peek() == '"' ? quoted() : word(); }

  // Items with commas between them, and then `end`.
  template <class Item>
  auto list(char end, const Item& item) {
    std::vector<decltype(item())> items;
    while (!take(end)) {
      if (!items.empty()) expect(',');
      items.push_back(item());
    }
    return items;
  }

 private:
  std::string_view all_, rest_;
};

// Reads one graph. A region has a parser of its own, and so its own names.
class Parser {
 public:
  explicit Parser(Tokens& in) : in_(in) {}

  Size size() {
    Size sum = term();
    while (in_.take('+') || in_.peek() == '-') sum = sum + term();
    return sum;
  }

  Target target() {
    in_.skip_lines();
    one_of({"target"});
    Target target{static_cast<Device>(one_of({"cpu", "cuda"})),
                  static_cast<OperatorSet>(one_of({"standard", "contrib", "native"}))};
    target.features.bfloat16_matmuls = in_.peek() != '\n' && one_of({"bfloat16"}) == 0;
    return target;
  }

  void read(Graph& graph) {
    graph_ = &graph;
    for (int position = 0;; ++position) {
      in_.expect('\n');
      in_.skip_lines();
      graph.set_position(position);
      if (in_.peek() == '%') {
        node();
      } else if (!statement()) {
        return in_.skip_lines();
      }
    }
  }

 private:
  int one_of(std::initializer_list<std::string_view> words) {
    const std::string word = in_.word();
    const auto* found = std::ranges::find(words, word);
    if (found == words.end()) in_.fail("did not expect " + word);
    return static_cast<int>(found - words.begin());
  }

  Size term() {
    Size product = factor();
    while (in_.take('*')) product = product * factor();
    return product;
  }

  Size factor() {
    if (in_.peek() == '-' || std::isdigit(static_cast<unsigned char>(in_.peek())) != 0) {
      return in_.number<int64_t>();
    }
    const std::string name = in_.symbol();
    if (!in_.take('(')) {
      return Size::symbol(name, lowest_.try_emplace(name, Size::kUnbounded).first->second);
    }
    const Shape both = in_.list(')', [&] { return size(); });
    if (both.size() == 2 && name == "floor_div") return floor_div(both[0], both[1]);
    if (both.size() == 2 && name == "max") return max(both[0], both[1]);
    if (both.size() == 2 && name == "min") return min(both[0], both[1]);
    in_.fail(name + " is no function of two sizes");
  }

  Shape shape() {
    in_.expect('[');
    return in_.list(']', [&] { return size(); });
  }

  Type type() {
    const std::string name = in_.word();
    if (dtype_named(name) == DType::unsupported) in_.fail(name + " is no dtype");
    return {dtype_named(name), shape()};
  }

  std::pair<std::string, Type> definition() {
    in_.expect('%');
    std::string name = in_.word();
    in_.expect(':');
    return {std::move(name), type()};
  }

  void define(const std::string& name, Value value) {
    if (!values_.emplace(name, value).second) in_.fail('%' + name + " is defined twice");
  }

  Value operand() {
    if (in_.take('_')) return {};
    if (in_.take('%')) {
      const std::string name = in_.word();
      if (!values_.contains(name)) in_.fail('%' + name + " is not defined");
      return values_[name];
    }
    const Type held = type();
    in_.expect('{');
    std::string bytes;
    const auto element = [&] {
      return is_float(held.dtype) ? encode(in_.number<double>(), held.dtype)
                                  : encode(in_.number<int64_t>(), held.dtype);
    };
    for (const std::string& one : in_.list('}', element)) bytes += one;
    return Builder(*graph_).constant(held, bytes);
  }

  Values operands(char end) {
    return in_.list(end, [&] { return operand(); });
  }

  // False after the last.
  bool statement() {
    switch (one_of({"symbol", "input", "bind", "return"})) {
      case 0: {
        const std::string name = in_.symbol();
        in_.expect('>');
        in_.expect('=');
        lowest_[name] = in_.number<int64_t>();
        return true;
      }
      case 1: {
        const auto [name, held] = definition();
        define(name, graph_->add_input(name, held, in_.peek() != '\n' && one_of({"frozen"}) == 0));
        return true;
      }
      case 2: {
        const std::string name = in_.symbol();
        in_.expect('=');
        graph_->bind(name, operand());
        return true;
      }
      default:
        graph_->set_outputs(operands('\n'));
        return false;
    }
  }

  Attribute attribute(schema::Kind kind) {
    if (kind == schema::Kind::integer) return in_.number<int64_t>();
    if (kind == schema::Kind::real) return in_.number<double>();
    if (kind == schema::Kind::text) return in_.quoted();
    if (kind == schema::Kind::sizes) return shape();
    in_.expect('[');
    return in_.list(']', [&] { return in_.number<int64_t>(); });
  }

  void node() {
    const auto results = in_.list('=', [&] { return definition(); });
    const std::string name = in_.word();
    const schema::Operator* op = schema::find(name);
    if (op == nullptr) in_.fail(name + " is not declared");
    in_.expect('(');
    Node draft{.op = *op, .inputs = operands(')')};
    while (in_.peek() != '\n') trait(draft);

    std::vector<Type> types;
    types.reserve(results.size());
    for (const auto& result : results) types.push_back(result.second);
    Node& node = graph_->add(*op, draft.inputs, types, draft.attributes);
    if (draft.effect) graph_->mark_effect(node);
    node.in_place = draft.in_place;
    node.regions = draft.regions;
    for (Value earlier : draft.after) graph_->add_after(node, earlier);
    for (size_t i = 0; i < results.size(); ++i) define(results[i].first, node.output(i));
  }

  void trait(Node& draft) {
    if (in_.take('{')) {
      Parser inner(in_);
      inner.read(draft.regions.emplace_back(std::make_shared<Region>(inner.target()))->graph);
      return in_.expect('}');
    }
    const std::string word = in_.word();
    if (in_.take('=')) {
      const schema::Attribute* declared = draft.op->attribute(word);
      if (declared == nullptr) declared = schema::kAnyNode.attribute(word);
      if (declared == nullptr) in_.fail(draft.name() + " has no attribute " + word);
      draft.attributes[*declared] = attribute(declared->kind);
    } else if (word == "after" && in_.take('(')) {
      draft.after = operands(')');
    } else if (word == "effect" || word == "in_place") {
      (word == "effect" ? draft.effect : draft.in_place) = true;
    } else {
      in_.fail("did not expect " + word);
    }
  }

  Tokens& in_;
  Graph* graph_ = nullptr;
  std::map<std::string, int64_t> lowest_;
  std::map<std::string, Value> values_;
};

}  // namespace

std::unique_ptr<Graph> parse_graph(std::string_view text) {
  Tokens in(text);
  Parser parser(in);
  auto graph = std::make_unique<Graph>(parser.target());
  parser.read(*graph);
  if (in.peek() != '\0') in.fail("expected nothing after the return");
  return graph;
}

Size parse_size(std::string_view text) {
  Tokens in(text);
  Size size = Parser(in).size();
  if (in.peek() != '\0') in.fail("expected the end of the size");
  return size;
}

}  // namespace ortbridge
