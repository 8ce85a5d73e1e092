#include "passes/cuda/common_space.h"

#include <algorithm>

#include "schema/cuda_nodes.h"

namespace ortbridge {
namespace {

using Result = Formula::Result;

// Neighbouring axes that are all reduced, or all kept, as one.
struct Run {
  bool reduced;
  Size size;
  bool operator==(const Run&) const = default;
};

std::vector<Run> runs_of(const Formula& formula) {
  std::vector<Run> runs;
  for (int d = 0; d < formula.shape.size(); ++d) {
    if (formula.shape[d] == 1) continue;
    const bool reduced = std::ranges::count(formula.axes, d) != 0;
    if (runs.empty() || runs.back().reduced != reduced) runs.push_back({reduced, 1});
    runs.back().size = runs.back().size * formula.shape[d];
  }
  return runs;
}

bool take_space(Builder& b, Formula& formula, const Formula& space) {
  Formula moved = formula;
  moved.axes.clear();
  if (!moved.reshape(b, space.shape)) return false;
  moved.axes = space.axes;
  formula = std::move(moved);
  return true;
}

bool lift_to_totals(Builder& b, Formula& formula, const Formula& space) {
  if (!formula.reshape(b, space.total_shape())) return false;
  for (Formula::Term& term : formula.terms) {
    if (term.input) term.input = b.expand(term.input, space.shape);
  }
  for (Result& result : formula.results) result.kind = Result::total;
  formula.shape = space.shape;
  formula.axes = space.axes;
  return true;
}

// For each term, how many reductions come before it, one after another.
std::vector<int> stages_of(const Formula& formula) {
  std::vector<int> stages(formula.terms.size(), -1);
  const auto visit = [&](const auto& self, int index) -> int {
    if (stages[index] >= 0) return stages[index];
    int stage = 0;
    for (const int operand : formula.terms[index].operands) {
      stage = std::max(stage, self(self, operand));
    }
    return stages[index] = stage + is_reduction(formula.terms[index].op);
  };
  for (int index = 0; index < stages.size(); ++index) visit(visit, index);
  return stages;
}

bool is_one_walk(const Formula& formula) {
  const std::vector<int> stages = stages_of(formula);
  return std::ranges::all_of(formula.results, [&](const Result& result) {
    const auto is_early = [&](int term) { return stages[term] <= (result.kind == Result::total); };
    return std::ranges::all_of(result.terms, is_early);
  });
}

bool at_most(const Size& size, int64_t limit) {
  return size.is_constant() && size.value() <= limit;
}

}  // namespace

bool fit_into(Builder& b, Formula& formula, const Formula& space) {
  if (!formula.axes.empty()) {
    return !space.axes.empty() && runs_of(formula) == runs_of(space) &&
           take_space(b, formula, space);
  }
  if (product(formula.shape) == product(space.shape)) return take_space(b, formula, space);
  return !space.axes.empty() && formula.can_reshape() &&
         product(formula.shape) == product(space.total_shape()) &&
         lift_to_totals(b, formula, space);
}

bool reduces_columns(const Formula& formula) {
  const std::vector<Run> runs = runs_of(formula);
  return runs.size() > 1 && !runs.back().reduced;
}

bool fit_columns_into_rows(Builder& b, Formula& formula, const Formula& space) {
  constexpr int64_t kShortestRow = 128;
  const std::vector<Run> runs = runs_of(formula);
  if (runs.size() != 2 || !runs[0].reduced ||
      runs_of(space) != std::vector<Run>{{false, runs[0].size}, {true, runs[1].size}} ||
      at_most(runs[0].size, 2 * kPartialRows) || at_most(runs[1].size, kShortestRow - 1) ||
      !at_most(runs[1].size, kLongestPartialRow) || !is_one_walk(formula)) {
    return false;
  }
  Formula moved = formula;
  for (Result& result : moved.results) {
    if (result.kind != Result::total) continue;
    const Formula::Term& sum = moved.terms[result.terms[0]];
    if (sum.op != "sum" || sum.dtype != DType::float32) return false;
    result = {.terms = sum.operands, .kind = Result::partial};
  }
  if (!take_space(b, moved, space)) return false;
  formula = std::move(moved);
  return true;
}

// A size that varies is taken to be a usual one for where it stands: that of a sequence or a batch.
bool fills_a_gpu(const Formula& formula) {
  constexpr int64_t kShortRow = 32768, kLongRow = 262144, kShortColumn = 512, kFewRows = 127;
  if (is_one_walk(formula)) return true;
  const Size kept = product(formula.total_shape());
  const Size reduced = product(permuted(formula.shape, formula.axes));
  if (at_most(product(formula.shape), kShortRow)) return true;
  if (reduces_columns(formula)) return at_most(reduced, kShortColumn);
  const bool is_one_axis = formula.axes.size() == 1 && formula.shape.size() > 1;
  if (!reduced.is_constant()) return is_one_axis;
  return reduced.value() <= (is_one_axis || !at_most(kept, kFewRows) ? kLongRow : kShortRow);
}

}  // namespace ortbridge
