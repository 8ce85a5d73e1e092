// Has a program write its rows with the zeros of a padding after them, which spares a copy. The
// gradient of a language model's logits is padded so for its two products.
#include <algorithm>
#include <cmath>

#include "ir/window.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "passes/program_draft.h"
#include "passes/view_chain.h"

namespace ortbridge {
namespace {

bool pads_rows_with_zeros(const Node& concat) {
  const std::optional<double> fill = concat.inputs.back().scalar();
  return concat.inputs.size() == 2 && fill == 0.0 && !std::signbit(*fill) &&
         concat.integer("axis") == concat.output().rank() - 1 &&
         concat.output().size(-1).is_constant();
}

Values pad_in_place(Builder& b, const Node& concat) {
  const Value rows = concat.input(0), written = rows.base();
  Node* program = written.made_by(kPointwiseOp);
  const auto takes_strides = [&](const Reader& reader) {
    return reader.node == &concat || reader.node->is(kPointwiseOp);
  };
  if (program == nullptr || !pads_rows_with_zeros(concat) || written.rank() == 0 ||
      written.size(-1) != rows.size(-1) || window_of(rows).buffer != written ||
      !window_of(rows).is_whole() || !std::ranges::all_of(readers_of(written), takes_strides)) {
    return {};
  }
  ProgramDraft draft = ProgramDraft::of(b, *program);
  ProgramDraft::Result& result = draft.results[written.index()];
  if (result.kind != ProgramDraft::Result::whole || result.terms.size() > 1) return {};
  result.kind = ProgramDraft::Result::padded;
  result.length = concat.output().size(-1).value();
  b.graph().set_position(program->position);
  Values outputs = draft.emit(b);
  const Value padded = outputs[written.index()];
  outputs[written.index()] = b.slice(padded, -1, 0, written.size(-1));
  b.graph().replace(*program, outputs);
  return {b.reshape(padded, concat.output().shape())};
}

// Last, as it ties the program to its shape.

}  // namespace

bool passes::pad_in_place(Graph& graph) {
  return rewrite_nodes(graph, "ortbridge.Concat", ortbridge::pad_in_place);
}

}  // namespace ortbridge
