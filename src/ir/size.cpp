#include "ir/size.h"

#include <algorithm>

#include "ir/unsupported.h"

namespace ortbridge {
namespace {

using Term = Size::Term;
using Kind = Size::Atom::Kind;
using Factor = std::shared_ptr<const Size::Atom>;

bool before(const Factor& a, const Factor& b) { return a->text < b->text; }

// Highest degree first. Multiplying two terms by a third keeps their order, which division needs.
bool leads(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return a.factors.size() > b.factors.size();
  return std::ranges::lexicographical_compare(a.factors, b.factors, before);
}

bool alike(const Term& a, const Term& b) { return !leads(a, b) && !leads(b, a); }

int64_t floored(int64_t a, int64_t b) {
  if (b == 0) throw std::domain_error("a size is divided by zero");
  if (b == -1) return static_cast<int64_t>(0 - static_cast<uint64_t>(a));
  return a / b - ((a % b != 0 && (a < 0) != (b < 0)) ? 1 : 0);
}

// Slices end at the largest integer, so arithmetic on sizes wraps instead of being undefined.
int64_t plus(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) + b); }
int64_t times(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * b); }

int64_t evaluate_atom(const Size::Atom& atom, const Bindings& bindings) {
  if (atom.kind == Kind::symbol) {
    for (const auto& [name, value] : bindings) {
      if (name == atom.text) return value;
    }
    throw std::logic_error("the size " + atom.text + " has no value");
  }
  const int64_t left = atom.left.evaluate(bindings);
  const int64_t right = atom.right.evaluate(bindings);
  if (atom.kind == Kind::floor_div) return floored(left, right);
  return atom.kind == Kind::max ? std::max(left, right) : std::min(left, right);
}

std::string call_text(const char* function, const Size& a, const Size& b) {
  return std::string(function) + "(" + a.text() + ", " + b.text() + ")";
}

}  // namespace

Size Size::symbol(const std::string& name, int64_t lowest) {
  return of({.kind = Kind::symbol, .text = name, .lowest = lowest});
}

Size Size::of(Atom atom) { return sum_of({{1, {std::make_shared<const Atom>(std::move(atom))}}}); }

Size Size::sum_of(std::vector<Term> terms) {
  std::ranges::sort(terms, leads);
  std::vector<Term> merged;
  Size sum;
  for (Term& term : terms) {
    if (term.factors.empty()) {
      sum.constant_ = plus(sum.constant_, term.coefficient);
    } else if (!merged.empty() && alike(merged.back(), term)) {
      merged.back().coefficient = plus(merged.back().coefficient, term.coefficient);
    } else {
      merged.push_back(std::move(term));
    }
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  if (!merged.empty()) sum.terms_ = std::make_shared<const std::vector<Term>>(std::move(merged));
  return sum;
}

const std::vector<Term>& Size::terms() const {
  static const std::vector<Term> kNone;
  return terms_ ? *terms_ : kNone;
}

std::vector<Term> Size::all_terms() const {
  std::vector<Term> all = terms();
  if (constant_ != 0) all.push_back({constant_, {}});
  return all;
}

int64_t Size::value() const {
  unsupported_if(!is_constant(), "a size that varies from call to call");
  return constant_;
}

int64_t Size::lowest() const {
  int64_t sum = constant_;
  for (const Term& term : terms()) {
    if (term.coefficient < 0) return kUnbounded;
    int64_t least = term.coefficient;
    for (const Factor& factor : term.factors) {
      if (factor->lowest < 0) return kUnbounded;
      least = times(least, factor->lowest);
    }
    sum = plus(sum, least);
  }
  return sum;
}

int64_t Size::evaluate(const Bindings& bindings) const {
  if (is_constant()) return constant_;
  int64_t sum = constant_;
  for (const Term& term : *terms_) {
    int64_t part = term.coefficient;
    for (const Factor& factor : term.factors) {
      if (__builtin_mul_overflow(part, evaluate_atom(*factor, bindings), &part)) [[unlikely]]
        throw std::runtime_error("ortbridge: the integer " + text() + " overflows 64 bits");
    }
    sum = plus(sum, part);
  }
  return sum;
}

std::string Size::text() const {
  if (is_constant()) return std::to_string(constant_);
  std::string text;
  for (const Term& term : all_terms()) {
    std::string part =
        term.coefficient == 1 && !term.factors.empty() ? "" : std::to_string(term.coefficient);
    for (const Factor& factor : term.factors) part += (part.empty() ? "" : "*") + factor->text;
    text += (text.empty() || part[0] == '-' ? "" : "+") + part;
  }
  return text;
}

void Size::collect_symbols(std::vector<std::string>& names) const {
  for (const Term& term : terms()) {
    for (const Factor& factor : term.factors) {
      factor->left.collect_symbols(names);
      factor->right.collect_symbols(names);
      if (factor->kind == Kind::symbol && std::ranges::count(names, factor->text) == 0) {
        names.push_back(factor->text);
      }
    }
  }
}

std::optional<std::string> Size::linear_symbol() const {
  if (terms().size() != 1 || terms()[0].factors.size() != 1) return std::nullopt;
  const Atom& atom = *terms()[0].factors[0];
  return atom.kind == Kind::symbol ? std::optional(atom.text) : std::nullopt;
}

Size operator+(const Size& a, const Size& b) {
  if (a.is_constant() || b.is_constant()) {
    Size sum = a.is_constant() ? b : a;
    sum.constant_ = plus(a.constant_, b.constant_);
    return sum;
  }
  std::vector<Term> terms = a.all_terms();
  for (Term& term : b.all_terms()) terms.push_back(std::move(term));
  return Size::sum_of(std::move(terms));
}

Size operator*(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return times(a.constant_, b.constant_);
  if (a == 1 || b == 1) return a == 1 ? b : a;
  std::vector<Term> terms;
  for (const Term& x : a.all_terms()) {
    for (const Term& y : b.all_terms()) {
      Term& term = terms.emplace_back(Term{times(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors), before);
    }
  }
  return Size::sum_of(std::move(terms));
}

bool operator==(const Size& a, const Size& b) {
  if (a.constant_ != b.constant_) return false;
  return a.terms_ == b.terms_ ||
         std::ranges::equal(a.terms(), b.terms(), [](const Term& x, const Term& y) {
           return x.coefficient == y.coefficient && alike(x, y);
         });
}

std::optional<Size> Size::exact_quotient(const Size& divisor) const {
  const Term lead = divisor.all_terms().front();
  Size quotient;
  for (Size rest = *this; rest != 0;) {
    const Term top = rest.all_terms().front();
    Term part{floored(top.coefficient, lead.coefficient), {}};
    if (times(part.coefficient, lead.coefficient) != top.coefficient ||
        !std::ranges::includes(top.factors, lead.factors, before)) {
      return std::nullopt;
    }
    std::ranges::set_difference(top.factors, lead.factors, std::back_inserter(part.factors),
                                before);
    quotient = quotient + sum_of({part});
    rest = rest - sum_of({part}) * divisor;
  }
  return quotient;
}

Size floor_div(const Size& a, const Size& b) {
  if (b == 0 || (a.is_constant() && b.is_constant())) return floored(a.constant_, b.constant_);
  if (const auto quotient = a.exact_quotient(b)) return *quotient;
  // Whole multiples of a constant divisor move outside, so that equal sizes get one form.
  Size whole;
  if (b.is_constant() && b.constant_ > 0) {
    whole = floored(a.constant_, b.constant_);
    for (const Term& term : a.terms()) {
      if (term.coefficient % b.constant_ != 0) continue;
      whole = whole + Size::sum_of({{term.coefficient / b.constant_, term.factors}});
    }
  }
  const Size rest = a - whole * b;
  if (rest.is_constant() && b.is_constant()) return whole;
  int64_t lowest = Size::kUnbounded;
  if (rest.lowest() >= 0 && b.lowest() >= 0) {
    lowest = b.is_constant() ? rest.lowest() / b.constant_ : 0;
  }
  return whole + Size::of({Kind::floor_div, call_text("floor_div", rest, b), lowest, rest, b});
}

Size max(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return std::max(a.constant_, b.constant_);
  if (a.at_least(b) || b.at_least(a)) return a.at_least(b) ? a : b;
  if (b.text() < a.text()) return max(b, a);
  return Size::of({Kind::max, call_text("max", a, b), std::max(a.lowest(), b.lowest()), a, b});
}

Size min(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return std::min(a.constant_, b.constant_);
  if (a.at_least(b) || b.at_least(a)) return a.at_least(b) ? b : a;
  if (b.text() < a.text()) return min(b, a);
  return Size::of({Kind::min, call_text("min", a, b), std::min(a.lowest(), b.lowest()), a, b});
}

Size product(const Shape& shape) {
  Size result = 1;
  for (const Size& size : shape) result = result * size;
  return result;
}

bool is_constant(const Shape& shape) { return std::ranges::all_of(shape, &Size::is_constant); }

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t d = shape.size(); d > 1; --d) strides[d - 2] = strides[d - 1] * shape[d - 1];
  return strides;
}

Shape shape_of(const std::vector<int64_t>& sizes) { return {sizes.begin(), sizes.end()}; }

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape result = a;
  for (size_t d = 0; d < b.size(); ++d) {
    Size& size = result[a.size() - b.size() + d];
    if (b[d] == 1 || b[d] == size) continue;
    if (size != 1 && size.is_constant() && b[d].is_constant()) {
      throw std::logic_error("the shapes " + to_string(a) + " and " + to_string(b) +
                             " do not broadcast");
    }
    if (size == 1 || b[d].is_constant()) size = b[d];
  }
  return result;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (const Size& size : shape) text += (text.empty() ? "" : ", ") + size.text();
  return "[" + text + "]";
}

}  // namespace ortbridge
