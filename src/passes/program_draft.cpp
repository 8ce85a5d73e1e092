#include "passes/program_draft.h"

#include <algorithm>
#include <charconv>
#include <sstream>

#include "ir/constant.h"
#include "passes/view_chain.h"
#include "schema/cuda_nodes.h"

namespace ortbridge {
namespace {

std::string literal_of(Value scalar) {
  if (is_float(scalar.dtype())) return number_text(*scalar.scalar());
  const std::string& bytes = scalar.base().producer()->text("bytes");
  return std::to_string(decode_integer(bytes, scalar.dtype()));
}

// By Result::Kind.
constexpr std::string_view kResultWords[] = {"output", "total", "partial", "padded"};

bool is_random(const ProgramDraft::Term& term) {
  // On a GPU, the position is an operand.
  return (term.op == "uniform" && term.operands.size() == 1) || term.op == "dropout";
}

// Numbers the terms as a depth-first walk finishes them, which keeps few tiles alive.
class Printer {
 public:
  explicit Printer(const ProgramDraft& draft) : draft_(draft), numbers_(draft.terms.size(), -1) {}

  std::string references(const std::vector<int>& terms) {
    std::string words;
    for (const int term : terms) words += " %" + std::to_string(number(term));
    return words;
  }

  std::string text;
  Values inputs;

 private:
  int number(int index) {
    if (numbers_[index] >= 0) return numbers_[index];
    const ProgramDraft::Term& term = draft_.terms[index];
    const std::string operands = references(term.operands);
    text += term.op + " " + std::string(name_of(term.dtype)) + operands +
            (term.literal.empty() ? "" : " " + term.literal) + "; ";
    if (term.input) inputs.push_back(term.input);
    return numbers_[index] = count_++;
  }

  const ProgramDraft& draft_;
  std::vector<int> numbers_;
  int count_ = 0;
};

// The kernel broadcasts by itself, and a whole buffer is cheaper to describe than a view. It takes
// the shape from its inputs, so one of them stays whole.
void drop_expansions(Values& inputs) {
  const auto is_expanded = [](Value input) { return input.made_by("view.expand") != nullptr; };
  const bool all = std::ranges::all_of(inputs, is_expanded);
  for (size_t i = all ? 1 : 0; i < inputs.size(); ++i) {
    if (is_expanded(inputs[i])) inputs[i] = inputs[i].producer()->input(0);
  }
}

}  // namespace

std::string number_text(double number) {
  char text[32];
  return {text, std::to_chars(text, text + sizeof(text), number).ptr};
}

ProgramDraft ProgramDraft::of(Builder& b, const Node& node) {
  ProgramDraft draft;
  for (Value input : node.inputs) draft.shape = broadcast(draft.shape, input.shape());
  size_t next_input = 0;
  std::istringstream statements(node.text("program"));
  for (std::string statement; std::getline(statements, statement, ';');) {
    std::istringstream words(statement);
    Term term;
    std::string second = "0";
    words >> term.op;
    if (term.op == "over") {
      for (int64_t axis = 0; words >> axis;) draft.axes.push_back(axis);
      continue;
    }
    const auto* result = std::ranges::find(kResultWords, term.op);
    const bool is_result = result != std::end(kResultWords);
    if (!is_result) words >> second;
    for (std::string word; words >> word;) {
      if (word[0] == '%') {
        term.operands.push_back(std::stoi(word.substr(1)));
      } else {
        term.literal += (term.literal.empty() ? "" : " ") + word;
      }
    }
    if (is_result || term.op == "concat") {
      const auto kind = static_cast<Result::Kind>(is_result ? result - kResultWords : 0);
      draft.results.push_back({term.operands, std::stoi(second), kind,
                               kind == Result::padded ? std::stoll(term.literal) : 0});
      continue;
    }
    term.dtype = dtype_named(second);
    if (term.op == "input") term.input = b.expand(node.input(next_input++), draft.shape);
    draft.terms.push_back(std::move(term));
  }
  return draft;
}

int ProgramDraft::add(Term term) {
  const auto same = std::ranges::find_if(terms, [&](const Term& other) {
    return other.op == term.op && other.dtype == term.dtype && other.operands == term.operands &&
           other.literal == term.literal && (!term.input || same_elements(other.input, term.input));
  });
  if (same != terms.end()) return static_cast<int>(same - terms.begin());
  terms.push_back(std::move(term));
  return static_cast<int>(terms.size()) - 1;
}

int ProgramDraft::read(Builder& b, Value value) {
  if (value.scalar()) return add({"constant", value.dtype(), {}, literal_of(value)});
  return add({.op = "input", .dtype = value.dtype(), .input = b.expand(value, shape)});
}

size_t ProgramDraft::input_count() const { return std::ranges::count(terms, "input", &Term::op); }

Shape ProgramDraft::total_shape() const {
  Shape sizes = shape;
  for (const int64_t axis : axes) sizes[axis] = 1;
  return sizes;
}

bool ProgramDraft::can_reshape() const {
  return axes.empty() && std::ranges::none_of(terms, is_random) &&
         std::ranges::none_of(results, [](const Result& one) { return one.terms.size() > 1; });
}

bool ProgramDraft::reshape(Builder& b, const Shape& target) {
  if (target == shape) return true;
  if (product(target) != product(shape) || !can_reshape()) return false;
  std::vector<Term> reshaped = terms;
  for (Term& term : reshaped) {
    if (!term.input) continue;
    const bool copied = needs_copy(term.input);
    term.input = b.reshape(term.input, target);
    if (!copied && needs_copy(term.input)) return false;
  }
  terms = std::move(reshaped);
  shape = target;
  return true;
}

void ProgramDraft::transpose(Builder& b, const Integers& perm) {
  if (std::ranges::any_of(terms, is_random))
    throw std::logic_error("a random tensor's axes are fixed");
  shape = permuted(shape, perm);
  for (int64_t& axis : axes) axis = inverse_permutation(perm)[axis];
  std::ranges::sort(axes);
  for (Term& term : terms) {
    if (term.input) term.input = b.transpose(term.input, perm);
  }
  for (Result& result : results) {
    if (result.terms.size() > 1)
      result.axis = static_cast<int>(inverse_permutation(perm)[result.axis]);
  }
}

Values ProgramDraft::emit(Builder& b) const {
  Printer printer(*this);
  std::string outputs;
  std::vector<Type> types;
  for (const Result& result : results) {
    Type& type = types.emplace_back(Type{terms[result.terms[0]].dtype, shape});
    if (result.kind == Result::total) type.shape = total_shape();
    if (result.kind == Result::partial) type.shape = {kPartialRows, product(permuted(shape, axes))};
    if (result.kind == Result::padded) type.shape.back() = result.length;
    const auto parts = static_cast<int64_t>(result.terms.size());
    if (parts > 1) type.shape[result.axis] = shape[result.axis] * parts;
    outputs += outputs.empty() ? "" : "; ";
    outputs += parts > 1 ? "concat " + std::to_string(result.axis)
                         : std::string(kResultWords[result.kind]);
    outputs += printer.references(result.terms);
    if (result.kind == Result::padded) outputs += " " + std::to_string(result.length);
  }
  if (printer.inputs.empty()) {
    printer.text += "input bool; ";
    printer.inputs.push_back(b.zeros({DType::boolean, shape}));
  }
  if (!axes.empty()) outputs += "; over";
  for (const int64_t axis : axes) outputs += " " + std::to_string(axis);
  drop_expansions(printer.inputs);
  return b.fused("Pointwise", printer.inputs, types, {{"program", printer.text + outputs}});
}

}  // namespace ortbridge
