#include "plan/pipeline.h"

#include <unordered_map>

#include "lowering/definition.h"
#include "passes/copy.h"
#include "passes/pass.h"
#include "passes/pattern.h"
#include "passes/widen_dtypes.h"
#include "plan/schedule.h"

namespace ortbridge::plan {
namespace {

bool is_native(const Graph& graph) { return graph.dialect() == Dialect::native; }

bool is_computed(Value value) {
  const Node* node = value.producer();
  return node != nullptr && !node->is("Constant") && !node->is("sizes") && !node->in_place &&
         !node->is_view();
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
  run_passes(graph, is_native(graph) ? Stage::native : Stage::portable);
  expand_definitions(graph);
}

void optimize_part(Graph& graph, bool optimize) {
  if (is_native(graph)) {
    run_passes(graph, Stage::pointwise);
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
    return is_native(graph) ? dense_copy(b, value) : b.onnx("Identity", {value}, value.type());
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
    if ((known != places.end() && known->second < exact_count) ||
        (!is_free && !window.is_whole())) {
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
  if (is_native(graph)) fold_views(graph);
  expand_sizes(graph, read);
  widen_dtypes(graph);
  debug_print(graph, "finished");
  return schedule(graph);
}

}  // namespace ortbridge::plan
