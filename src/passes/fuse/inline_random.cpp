// Makes each Draw a step of the Pointwise nodes that read it, so that no mask is ever stored.
#include <algorithm>

#include "ir/window.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/program_draft.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

// The step that gives `view`, if that shows all of a Draw, with its axes in any order or repeated.
std::optional<ProgramDraft::Term> step_for(Builder& b, ProgramDraft& draft, Value view) {
  const Node* random = view.base().made_by("ortbridge.Random");
  if (random == nullptr) return std::nullopt;
  Window window = window_of(view);
  for (int d = 0; d < view.rank(); ++d) {
    if (window.strides[d] == 0) window.sizes[d] = 1;
  }
  const std::optional<Integers> order = dense_order(window.sizes, window.strides);
  if (!order || window.offset != 0 || window.buffer != random->output()) return std::nullopt;

  ProgramDraft::Term term{random->has("p") ? "dropout" : "uniform", DType::float32};
  term.operands = {draft.add(
      {.op = "input", .dtype = DType::int64, .input = b.expand(random->input(0), draft.shape)})};
  if (random->has("p")) term.literal = number_text(random->real("p"));
  for (const int64_t axis : *order) {
    if (window.sizes[axis] == 1) continue;
    term.literal += (term.literal.empty() ? "" : " ") + std::to_string(axis);
  }
  return term;
}

bool inline_into(Builder& b, ProgramDraft& draft) {
  bool changed = false;
  for (size_t i = 0; i < draft.terms.size(); ++i) {
    if (!draft.terms[i].input) continue;
    if (const auto step = step_for(b, draft, draft.terms[i].input)) {
      draft.terms[i] = *step;
      changed = true;
    }
  }
  return changed;
}

Values inline_into_reader(Builder& b, Node& node) {
  const auto is_random = [](Value x) { return x.base().made_by("ortbridge.Random"); };
  if (std::ranges::none_of(node.inputs, is_random)) return {};
  ProgramDraft draft = ProgramDraft::of(b, node);
  return inline_into(b, draft) ? draft.emit(b) : Values();
}

Values store(Builder& b, Node& random) {
  if (random.output().numel() == 0) return {b.zeros(random.output().type())};
  ProgramDraft draft{.shape = random.output().shape()};
  draft.results = {{{draft.read(b, random.output())}}};
  inline_into(b, draft);
  return draft.emit(b);
}

// Last, as the step ties its node to one order of axes.

}  // namespace

bool passes::inline_random(Graph& graph) {
  const bool inlined = rewrite_nodes(graph, kPointwiseOp, inline_into_reader);
  return rewrite_nodes(graph, "ortbridge.Random", store) || inlined;
}

}  // namespace ortbridge
