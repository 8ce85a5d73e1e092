// Symbolic sizes as ONNX arithmetic, each distinct part computed once.
#include <unordered_map>

#include "passes/pattern.h"
#include "plan/views.h"

namespace ortbridge::plan {
namespace {

class SizeWriter {
 public:
  SizeWriter(Graph& graph, const SymbolReader& read) : b_(graph), read_(read) {}

  Value vector(const Shape& sizes) {
    return cached(to_string(sizes), [&] {
      Values parts;
      Integers constants;
      for (const Size& size : sizes) {
        if (size.is_constant()) {
          constants.push_back(size.value());
          continue;
        }
        if (!constants.empty()) parts.push_back(b_.integers(std::exchange(constants, {})));
        parts.push_back(number(size));
      }
      if (!constants.empty()) parts.push_back(b_.integers(constants));
      if (parts.size() == 1) return parts[0];
      return b_.onnx("Concat", parts, {DType::int64, {static_cast<int64_t>(sizes.size())}},
                     {{"axis", 0}});
    });
  }

 private:
  template <class Make>
  Value cached(const std::string& key, const Make& make) {
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    const Value value = make();
    return known_[key] = value;
  }

  Value op(OpName name, const Values& inputs, DType dtype = DType::int64) {
    return b_.onnx(name, inputs, {dtype, {1}});
  }

  Value number(const Size& size) {
    return cached("=" + size.text(), [&] {
      Value sum = size.is_constant() || size.constant_part() != 0
                      ? b_.integers({size.constant_part()})
                      : Value();
      for (const Size::Term& term : size.terms()) {
        Value part = term.coefficient != 1 ? b_.integers({term.coefficient}) : Value();
        for (const auto& factor : term.factors) {
          part = part ? op("Mul", {part, atom(*factor)}) : atom(*factor);
        }
        sum = sum ? op("Add", {sum, part}) : part;
      }
      return sum;
    });
  }

  Value atom(const Size::Atom& atom) {
    using enum Size::Atom::Kind;
    return cached(atom.text, [&] {
      if (atom.kind == symbol) {
        const Value bound = b_.graph().binding(atom.text);
        return bound ? bound : read_(atom.text);
      }
      const Value x = number(atom.left);
      const Value y = number(atom.right);
      if (atom.kind == floor_div) {
        // ONNX Runtime's optimizer would turn 1 / y * z into z / y, even for integers.
        const bool is_plain = atom.lowest >= 0 && atom.left != 1;
        return op("Div", {is_plain ? x : op("Sub", {x, op("Mod", {x, y})}), y});
      }
      // ONNX Runtime's Max and Min are wrong for integers past 2^31.
      return op("Where",
                {op(atom.kind == min ? OpName("Less") : OpName("Greater"), {x, y}, DType::boolean),
                 x, y});
    });
  }

  Builder b_;
  const SymbolReader& read_;
  std::unordered_map<std::string, Value> known_;
};

}  // namespace

void expand_sizes(Graph& graph, const SymbolReader& read) {
  SizeWriter writer(graph, read);
  rewrite_nodes(graph, "sizes",
                [&](Builder&, Node& node) { return Values{writer.vector(node.sizes("sizes"))}; });
  graph.clear_bindings();
}

}  // namespace ortbridge::plan
