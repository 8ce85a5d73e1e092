// Makes each Total a program that reduces, which the later passes reorder and merge like any other.
#include <sstream>

#include "ops/cuda/definitions.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/program_draft.h"

namespace ortbridge {
namespace {

Values as_program(Builder& b, const Node& total) {
  ProgramDraft draft{.shape = total.input(0).shape(), .axes = total.integers("axes")};
  const int x = draft.read(b, total.input(0));
  std::istringstream kinds(total.text("kinds"));
  Values used;
  for (Value output : total.outputs) {
    std::string kind;
    kinds >> kind;
    if (output.users().empty()) continue;
    draft.results.push_back(
        {.terms = {draft.add({kind, output.dtype(), {x}})}, .kind = ProgramDraft::Result::total});
    used.push_back(output);
  }
  const Values outputs = draft.emit(b);
  Values replacements(total.outputs.size());
  for (size_t i = 0; i < used.size(); ++i) replacements[used[i].index()] = outputs[i];
  return replacements;
}

}  // namespace

bool passes::totals_as_programs(Graph& graph) { return rewrite_nodes(graph, kTotalOp, as_program); }

}  // namespace ortbridge
