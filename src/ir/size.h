// Integers that may be known only when a graph runs.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace ortbridge {

// The values of symbols in one call.
using Bindings = std::vector<std::pair<std::string, int64_t>>;

// A polynomial in normal form, so `==` means "equal whatever the symbols are" and `!=` means only
// "not known to be equal". Division rounds down, as in Python.
class Size {
 public:
  struct Atom;
  struct Term {
    int64_t coefficient;
    std::vector<std::shared_ptr<const Atom>> factors;
  };
  static constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::min();

  Size(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)
  static Size symbol(const std::string& name, int64_t lowest = 0);

  bool is_constant() const { return terms_ == nullptr; }
  // Throws Unsupported if the size is symbolic.
  int64_t value() const;
  // A lower bound, or kUnbounded.
  int64_t lowest() const;
  // Whether the size is at least `other` whatever the symbols are.
  bool at_least(const Size& other) const { return (*this - other).lowest() >= 0; }
  int64_t evaluate(const Bindings& bindings) const;
  std::string text() const;
  // Appends the names that `names` lacks.
  void collect_symbols(std::vector<std::string>& names) const;
  // If the size is a * symbol + b, that symbol's name.
  std::optional<std::string> linear_symbol() const;

  // The size is the sum of its terms and its constant part.
  const std::vector<Term>& terms() const;
  int64_t constant_part() const { return constant_; }

  friend Size operator+(const Size& a, const Size& b);
  friend Size operator-(const Size& a, const Size& b) { return a + b * -1; }
  friend Size operator-(const Size& a) { return a * -1; }
  friend Size operator*(const Size& a, const Size& b);
  friend bool operator==(const Size& a, const Size& b);
  friend Size floor_div(const Size& a, const Size& b);
  friend Size max(const Size& a, const Size& b);
  friend Size min(const Size& a, const Size& b);

 private:
  static Size sum_of(std::vector<Term> terms);
  static Size of(Atom atom);
  std::vector<Term> all_terms() const;
  std::optional<Size> exact_quotient(const Size& divisor) const;

  int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Size::Atom {
  enum class Kind { symbol, floor_div, max, min } kind;
  std::string text;  // A symbol's name. Atoms with the same text are the same.
  int64_t lowest = kUnbounded;
  Size left;
  Size right;
};

Size floor_div(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);
Size min(const Size& a, const Size& b);
inline Size ceil_div(const Size& a, const Size& b) { return floor_div(a + b - 1, b); }
inline Size mod(const Size& a, const Size& b) { return a - floor_div(a, b) * b; }
// 1 if a < b, or else 0.
inline Size less(const Size& a, const Size& b) { return min(max(b - a, 0), 1); }

using Shape = std::vector<Size>;

Size product(const Shape& shape);
bool is_constant(const Shape& shape);
Shape dense_strides(const Shape& shape);
Shape shape_of(const std::vector<int64_t>& sizes);
// NumPy's rule. A symbolic size is never taken to be 1.
Shape broadcast(const Shape& a, const Shape& b);
std::string to_string(const Shape& shape);

}  // namespace ortbridge
