#include "plan/pipeline.h"

#include <unordered_map>

#include "ops/cuda/definitions.h"
#include "passes/copy.h"
#include "passes/legalize/widen_dtypes.h"
#include "passes/pass.h"
#include "passes/pattern.h"
#include "plan/reuse.h"
#include "plan/schedule.h"

namespace ortbridge::plan {
namespace {

bool has_our_kernels(const Graph& graph) { return has_our_kernels(graph.dialect()); }
bool is_for_cuda(const Graph& graph) { return graph.dialect() == Dialect::cuda; }

bool is_computed(Value value) {
  const Node* node = value.producer();
  return node != nullptr && !node->is("Constant") && !node->is("sizes") && !node->in_place &&
         !node->is_view() && !(is_for_cuda(value.graph()) && is_positions(value));
}

}  // namespace

void optimize_whole(Graph& graph, bool optimize) {
  debug_print(graph, "lowered");
  if (optimize) {
    run_passes(graph, Stage::simplify);
    run_passes(graph, Stage::fuse);
  }
  expand_definitions(graph);
  if (!optimize) return;
  run_passes(graph, Stage::simplify);
  run_passes(graph, is_for_cuda(graph)       ? Stage::cuda
                    : has_our_kernels(graph) ? Stage::native
                                             : Stage::portable);
  expand_definitions(graph);
}

void optimize_part(Graph& graph, bool optimize) {
  if (has_our_kernels(graph)) {
    run_passes(graph, is_for_cuda(graph) ? Stage::cuda_kernels : Stage::pointwise);
    return;
  }
  expand_primitives(graph);
  expand_views(graph);
  expand_primitives(graph);
  expand_views(graph);
  if (optimize) run_passes(graph, Stage::simplify);
}

std::vector<Window> settle_outputs(Graph& graph, size_t first_free) {
  Builder b(graph);
  const auto copy = [&](Value value) {
    if (value.producer() != nullptr) graph.set_position(value.producer()->position);
    return has_our_kernels(graph) ? dense_copy(b, value)
                                  : b.onnx("Identity", {value}, value.type());
  };
  // A reshape that strides cannot express is a copy anyway, and that copy can be the output.
  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    const Value buffer = window_of(graph.outputs()[i]).buffer;
    if (buffer.producer() != nullptr && buffer.producer()->is_view()) {
      graph.replace(buffer, copy(buffer));
    }
  }
  std::vector<Window> windows;
  Values buffers;
  std::unordered_map<int, size_t> places;  // Of each buffer, by its id.
  size_t exact_count = 0;
  for (Value output : graph.outputs()) {
    const bool is_free = windows.size() >= first_free;
    Window window = window_of(output);
    const auto known = places.find(window.buffer.id());
    // What the caller can see and write shares no memory with anything else.
    // And a row of each state of a tensor that a loop fills would keep all those states.
    const bool is_row = is_assigned(window.buffer) && known == places.end() &&
                        window.buffer.numel().at_least(output.numel() * 4);
    if ((known != places.end() && known->second < exact_count) ||
        (!is_free && !window.is_whole()) || is_row) {
      window = window_of(copy(output));
    } else if (!is_computed(window.buffer)) {
      const bool repeats = is_free && window.buffer.numel() == 1;
      if (repeats) window.buffer = copy(window.buffer);
      if (!repeats) window = window_of(copy(output));
    }
    if (places.emplace(window.buffer.id(), buffers.size()).second) buffers.push_back(window.buffer);
    if (!is_free) exact_count = buffers.size();
    windows.push_back(window);
  }
  graph.set_outputs(buffers);
  return windows;
}

std::vector<Node*> finish(Graph& graph, const SymbolReader& read) {
  if (has_our_kernels(graph)) {
    reuse_assigned_buffers(graph);
    fold_views(graph);
  }
  if (!is_for_cuda(graph)) {
    expand_sizes(graph, read);
    widen_dtypes(graph);
  }
  debug_print(graph, "finished");
  return schedule(graph);
}

}  // namespace ortbridge::plan
