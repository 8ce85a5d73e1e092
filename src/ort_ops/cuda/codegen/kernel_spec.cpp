#include "ort_ops/cuda/codegen/kernel_spec.h"

#include <algorithm>
#include <sstream>

#include "kernels/core/operator.h"
#include "schema/cuda_nodes.h"

namespace ortbridge::cuda {

bool KernelSpec::Term::reduces() const { return is_reduction(op); }

KernelSpec::KernelSpec(std::string_view text, std::string message) : message(std::move(message)) {
  std::istringstream statements{std::string(text)};
  for (std::string statement; std::getline(statements, statement, ';');) {
    std::istringstream words(statement);
    std::string op;
    std::vector<std::string> literals;
    std::vector<int> operands;
    words >> op;
    for (std::string word; words >> word;) {
      word[0] == '%' ? operands.push_back(std::stoi(word.substr(1))) : literals.push_back(word);
    }
    int stage = 0;
    for (const int operand : operands) stage = std::max(stage, terms.at(operand).stage);

    using enum Output::Kind;
    if (op == "over") {
      for (const std::string& axis : literals) axes.push_back(std::stoi(axis));
    } else if (op == "concat") {
      outputs.push_back({whole, operands, std::stoi(literals.at(0))});
    } else if (op == "padded") {
      outputs.push_back({.terms = operands, .length = std::stoll(literals.at(0))});
    } else if (op == "output" || op == "total" || op == "partial") {
      outputs.push_back({op == "output" ? whole : op == "total" ? total : partial, operands});
    } else {
      Term& term = terms.emplace_back(Term{op, dtype_named(literals.at(0)), operands});
      kernels::require(term.dtype != DType::unsupported, "\"", statement, "\" names no dtype");
      if (op == "constant") term.literal = literals.at(1);
      if (op == "input" || op == "gather") term.input = input_count++;
      term.stage = stage + term.reduces();
      stages = std::max(stages, term.stage);
    }
  }
}

bool KernelSpec::has_partials() const {
  return std::ranges::count(outputs, Output::Kind::partial, &Output::kind) != 0;
}

bool KernelSpec::is_one_walk() const {
  const auto is_early = [&](const Output& output) {
    return output.kind == Output::Kind::total ||
           std::ranges::all_of(output.terms, [&](int term) { return terms[term].stage == 0; });
  };
  return stages <= 1 && !has_partials() && std::ranges::all_of(outputs, is_early);
}

}  // namespace ortbridge::cuda
