// One call of a kernel, in a form that can be mutated, printed and built again.
#pragma once

#include <random>

#include "kernel_harness.h"

namespace ortbridge::testing {

struct Operand {
  enum class Layout : uint8_t { dense, reversed, channels_last, gaps, repeated, count };

  DType dtype = DType::float32;
  std::vector<int64_t> shape;
  Layout layout = Layout::dense;
  // Repeated to fill the buffer. A float is made from each, and the extremes give NaN and infinity.
  std::vector<int64_t> values{1, 0, 2};
  bool present = true;

  Array build() const;
};

struct FuzzCase {
  AttributeMap attributes;
  std::vector<Operand> operands;
  int outputs = 1;

  static FuzzCase from(const Example& example);
  Inputs build() const;
  std::string describe() const;
};

class Mutator {
 public:
  explicit Mutator(unsigned seed) : generator_(seed) {}

  // Keeps the names of the attributes that a kernel looked up, and the words of its message.
  void learn(const AttributeMap& asked, const std::string& message);
  // Makes a few changes. Most keep the operands in agreement, so that the case gets past the
  // checks.
  FuzzCase mutate(FuzzCase start);
  size_t below(size_t limit) { return generator_() % limit; }

 private:
  template <class Items>
  auto& any_of(Items& items) {
    return *std::next(std::begin(items), static_cast<ptrdiff_t>(below(std::size(items))));
  }
  int64_t size();
  int64_t integer();
  void change_list(std::vector<int64_t>& list, int64_t value);
  void change_text(std::string& text);
  void change_attribute(FuzzCase& call);
  void change_operand(FuzzCase& call);
  void change_all_operands(FuzzCase& call);

  std::mt19937 generator_;
  AttributeMap asked_;
  std::vector<std::string> words_{""};
};

}  // namespace ortbridge::testing
