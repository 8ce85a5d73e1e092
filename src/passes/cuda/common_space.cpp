#include "passes/cuda/common_space.h"

#include <algorithm>

#include "schema/cuda_nodes.h"

namespace ortbridge {
namespace {

using Result = ProgramDraft::Result;

// Neighbouring axes that are all reduced, or all kept, as one.
struct Run {
  bool reduced;
  Size size;
  bool operator==(const Run&) const = default;
};

std::vector<Run> runs_of(const ProgramDraft& draft) {
  std::vector<Run> runs;
  for (int d = 0; d < draft.shape.size(); ++d) {
    if (draft.shape[d] == 1) continue;
    const bool reduced = std::ranges::count(draft.axes, d) != 0;
    if (runs.empty() || runs.back().reduced != reduced) runs.push_back({reduced, 1});
    runs.back().size = runs.back().size * draft.shape[d];
  }
  return runs;
}

bool take_space(Builder& b, ProgramDraft& draft, const ProgramDraft& space) {
  ProgramDraft moved = draft;
  moved.axes.clear();
  if (!moved.reshape(b, space.shape)) return false;
  moved.axes = space.axes;
  draft = std::move(moved);
  return true;
}

bool lift_to_totals(Builder& b, ProgramDraft& draft, const ProgramDraft& space) {
  if (!draft.reshape(b, space.total_shape())) return false;
  for (ProgramDraft::Term& term : draft.terms) {
    if (term.input) term.input = b.expand(term.input, space.shape);
  }
  for (Result& result : draft.results) result.kind = Result::total;
  draft.shape = space.shape;
  draft.axes = space.axes;
  return true;
}

// For each term, how many reductions come before it, one after another.
std::vector<int> stages_of(const ProgramDraft& draft) {
  std::vector<int> stages(draft.terms.size(), -1);
  const auto visit = [&](const auto& self, int index) -> int {
    if (stages[index] >= 0) return stages[index];
    int stage = 0;
    for (const int operand : draft.terms[index].operands) {
      stage = std::max(stage, self(self, operand));
    }
    return stages[index] = stage + is_reduction(draft.terms[index].op);
  };
  for (int index = 0; index < stages.size(); ++index) visit(visit, index);
  return stages;
}

bool is_one_walk(const ProgramDraft& draft) {
  const std::vector<int> stages = stages_of(draft);
  return std::ranges::all_of(draft.results, [&](const Result& result) {
    const auto is_early = [&](int term) { return stages[term] <= (result.kind == Result::total); };
    return std::ranges::all_of(result.terms, is_early);
  });
}

bool at_most(const Size& size, int64_t limit) {
  return size.is_constant() && size.value() <= limit;
}

}  // namespace

bool fit_into(Builder& b, ProgramDraft& draft, const ProgramDraft& space) {
  if (!draft.axes.empty()) {
    return !space.axes.empty() && runs_of(draft) == runs_of(space) && take_space(b, draft, space);
  }
  if (product(draft.shape) == product(space.shape)) return take_space(b, draft, space);
  return !space.axes.empty() && draft.can_reshape() &&
         product(draft.shape) == product(space.total_shape()) && lift_to_totals(b, draft, space);
}

bool reduces_columns(const ProgramDraft& draft) {
  const std::vector<Run> runs = runs_of(draft);
  return runs.size() > 1 && !runs.back().reduced;
}

bool fit_columns_into_rows(Builder& b, ProgramDraft& draft, const ProgramDraft& space) {
  constexpr int64_t kShortestRow = 128;
  const std::vector<Run> runs = runs_of(draft);
  if (runs.size() != 2 || !runs[0].reduced ||
      runs_of(space) != std::vector<Run>{{false, runs[0].size}, {true, runs[1].size}} ||
      at_most(runs[0].size, 2 * kPartialRows) || at_most(runs[1].size, kShortestRow - 1) ||
      !at_most(runs[1].size, kLongestPartialRow) || !is_one_walk(draft)) {
    return false;
  }
  ProgramDraft moved = draft;
  for (Result& result : moved.results) {
    if (result.kind != Result::total) continue;
    const ProgramDraft::Term& sum = moved.terms[result.terms[0]];
    if (sum.op != "sum" || sum.dtype != DType::float32) return false;
    result = {.terms = sum.operands, .kind = Result::partial};
  }
  if (!take_space(b, moved, space)) return false;
  draft = std::move(moved);
  return true;
}

// A size that varies is taken to be a usual one for where it stands: that of a sequence or a batch.
bool fills_a_gpu(const ProgramDraft& draft) {
  constexpr int64_t kShortRow = 32768, kLongRow = 262144, kShortColumn = 512, kFewRows = 127;
  if (is_one_walk(draft)) return true;
  const Size kept = product(draft.total_shape());
  const Size reduced = product(permuted(draft.shape, draft.axes));
  if (at_most(product(draft.shape), kShortRow)) return true;
  if (reduces_columns(draft)) return at_most(reduced, kShortColumn);
  const bool is_one_axis = draft.axes.size() == 1 && draft.shape.size() > 1;
  if (!reduced.is_constant()) return is_one_axis;
  return reduced.value() <= (is_one_axis || !at_most(kept, kFewRows) ? kLongRow : kShortRow);
}

}  // namespace ortbridge
