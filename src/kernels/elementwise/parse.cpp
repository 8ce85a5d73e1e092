// Reads and checks a program's text.
#include <cstring>

#include "kernels/core/operator.h"
#include "kernels/elementwise/program.h"
#include "schema/numbers.h"

namespace ortbridge::kernels::pointwise {
namespace {

// Takes what comes before the next `separator` off the front of `text`.
std::string_view take(std::string_view& text, char separator) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  const std::string_view part = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(part.size() + 1, text.size()));
  return part;
}

}  // namespace

class Program::Parser {
 public:
  Parser(Program& program, std::string_view statement)
      : program_(program), statement_(statement), rest_(statement) {}

  void parse() {
    const std::string_view name = word();
    if (name == "output" || name == "concat") {
      parse_output(name == "concat");
    } else {
      expect(program_.values_.size() < kMostValues, "is one value too many");
      Term value{.dtype = dtype_named(word())};
      expect(value.dtype != DType::unsupported, "names no dtype");
      if (name == "input") {
        parse_input(value);
      } else if (name == "constant") {
        parse_constant(value);
      } else if (name == "uniform" || name == "dropout") {
        parse_random(value, name == "dropout");
      } else {
        parse_step(value, name);
      }
      program_.values_.push_back(value);
    }
    expect(done(), "has too many words");
  }

 private:
  void expect(bool condition, const char* complaint) const {
    require(condition, "the program's statement \"", statement_, "\" ", complaint);
  }
  bool done() const { return rest_.find_first_not_of(' ') == std::string_view::npos; }
  std::string_view word() {
    expect(!done(), "has too few words");
    return take(rest_, ' ');
  }
  template <class T>
  T number(std::string_view text) const {
    T result{};
    expect(!text.empty() && read_number(text, result) == text.size(), "has a malformed number");
    return result;
  }
  int axis() {
    const int result = number<int>(word());
    expect(result >= 0 && result < kMaxRank, "has an axis out of range");
    return result;
  }
  int reference() {
    const std::string_view text = word();
    expect(text[0] == '%', "needs a value, such as %0");
    const int index = number<int>(text.substr(1));
    expect(index >= 0 && index < program_.values_.size(), "reads a value that is not yet defined");
    return index;
  }
  DType dtype_of(int index) const { return program_.values_[index].dtype; }

  void parse_input(Term& value) {
    value.kind = Kind::input;
    value.source = static_cast<int>(program_.inputs_.size());
    program_.inputs_.push_back(value.dtype);
  }

  void parse_constant(Term& value) {
    value.kind = Kind::constant;
    value.source = static_cast<int>(program_.constants_.size());
    const bool real = is_float(value.dtype);
    const double as_real = real ? number<double>(word()) : 0;
    const int64_t as_integer = real ? 0 : number<int64_t>(word());
    const void* source = real ? static_cast<const void*>(&as_real) : &as_integer;
    const Step cast =
        scalar_step(Primitive::cast, real ? DType::float64 : DType::int64, value.dtype);
    cast({1, kSplatLanes, program_.constants_.emplace_back().bytes, 0, {{source, 0, 0}}});
  }

  void parse_random(Term& value, bool dropout) {
    value.kind = Kind::random;
    value.source = static_cast<int>(program_.random_steps_.size());
    const Term& seed = program_.values_[reference()];
    expect(value.dtype == DType::float32, "must give float32");
    expect(seed.kind == Kind::input && seed.dtype == DType::int64, "needs an int64 input as seed");
    value.drop_rate = dropout ? number<double>(word()) : -1;
    expect(!dropout || (value.drop_rate >= 0 && value.drop_rate <= 1), "needs a rate in [0, 1]");
    RandomStep& random = program_.random_steps_.emplace_back(RandomStep{seed.source, {}});
    while (!done()) {
      const int next = axis();
      expect(std::ranges::count(random.axes, next) == 0, "repeats an axis");
      random.axes.push_back(next);
    }
    program_.cost_ += 1;
  }

  void parse_step(Term& value, std::string_view name) {
    const auto* info = std::ranges::find(kPrimitives, name, &PrimitiveInfo::name);
    expect(info != std::end(kPrimitives), "names no primitive");
    value.kind = Kind::step;
    value.primitive = info->id;
    value.operand_count = info->operands;
    for (int i = 0; i < info->operands; ++i) value.operands[i] = reference();
    const DType from = dtype_of(value.operands[info->operands - 1]);
    for (int i = 0; i < info->operands; ++i) {
      const bool condition = info->id == Primitive::where && i == 0;
      expect(dtype_of(value.operands[i]) == (condition ? DType::boolean : from), "mixes dtypes");
    }
    const Step scalar = scalar_step(info->id, from, value.dtype);
    expect(scalar != nullptr, "is not defined for these dtypes");
    static const std::vector<Simd> targets = supported_simd_targets();
    Step vector = nullptr;
    for (Simd target : targets) {
      vector = vector_step(target, info->id, from, value.dtype);
      value.steps[static_cast<int>(target)] = vector != nullptr ? vector : scalar;
    }
    const bool elementary = info->id >= Primitive::sqrt || info->id == Primitive::pow;
    program_.cost_ += vector != nullptr ? (elementary ? 1 : 0) : (elementary ? 32 : 2);
  }

  void parse_output(bool joined) {
    Output output{.axis = joined ? axis() : 0};
    do {
      const int index = reference();
      expect(output.parts == 0 || output.dtype == dtype_of(index), "mixes dtypes");
      output.dtype = dtype_of(index);
      ++output.parts;
      program_.values_[index].store = static_cast<int>(program_.stores_.size());
      program_.stores_.push_back(index);
    } while (joined && !done());
    program_.outputs_.push_back(output);
  }

  Program& program_;
  std::string_view statement_;
  std::string_view rest_;
};

Program::Program(std::string_view text) {
  while (!text.empty()) Parser(*this, take(text, ';')).parse();
  require(!outputs_.empty(), "the program has no output");
  assign_slots();
  link();
}

}  // namespace ortbridge::kernels::pointwise
