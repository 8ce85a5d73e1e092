// The form in which an operator is declared. operators.h is the list.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ortbridge::schema {

// Sizes may be symbolic, and never reach a kernel as attributes.
enum class Kind : uint8_t { integer, real, text, integers, sizes };

struct Attribute {
  std::string_view name;
  Kind kind{};
};

constexpr Attribute integer(std::string_view name) { return {name, Kind::integer}; }
constexpr Attribute real(std::string_view name) { return {name, Kind::real}; }
constexpr Attribute text(std::string_view name) { return {name, Kind::text}; }
constexpr Attribute integers(std::string_view name) { return {name, Kind::integers}; }
constexpr Attribute sizes(std::string_view name) { return {name, Kind::sizes}; }

enum class Home : uint8_t {
  // A kernel for the CPU. Exported files name these, so a released one keeps its meaning.
  cpu,
  // The same, and output 0 is the buffer of operand 0, which it writes.
  cpu_in_place,
  // A kernel for a GPU alone.
  cuda,
  // Gone before a graph is written.
  compiler,
  // ONNX's or ONNX Runtime's.
  foreign,
};

struct Operator {
  static constexpr size_t kMostAttributes = 20;

  // As a node has it, such as "ortbridge.Gemm".
  std::string_view name;
  Home home{};
  // Names with spaces between them. One with "?" may be absent, and one with "..." stands for any
  // number.
  std::string_view operands = "any...";
  std::string_view results = "any...";
  std::array<Attribute, kMostAttributes> attributes{};

  // Null if it has none of that name.
  constexpr const Attribute* attribute(std::string_view wanted) const {
    for (const Attribute& known : attributes) {
      if (known.name.empty()) break;
      if (known.name == wanted) return &known;
    }
    return nullptr;
  }
  // Without the domain.
  constexpr std::string_view type() const { return name.substr(name.rfind('.') + 1); }
};

}  // namespace ortbridge::schema
