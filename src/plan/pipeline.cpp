#include "plan/pipeline.h"

#include <unordered_map>

#include "ops/cuda/definitions.h"
#include "passes/copy.h"
#include "passes/legalize/widen_dtypes.h"
#include "passes/passes.h"
#include "passes/pattern.h"
#include "plan/index_checks.h"
#include "plan/reuse.h"
#include "plan/schedule.h"
#include "plan/standalone.h"

namespace ortbridge::plan {
namespace {

using passes::Stage;

// Whether a node stores the value in memory that it asks ONNX Runtime for.
bool has_own_buffer(Value value) {
  const Node* node = value.producer();
  return node != nullptr && !node->is("Constant") && !node->is("sizes") && !node->in_place &&
         !node->is_view() && !(value.graph().target().has_cuda_kernels() && is_positions(value));
}

// A region goes through all stages by itself. Copies of its node share it.
void finish_region(const Node& owner, Region& region, const Settings& settings) {
  if (!region.order.empty()) return;
  Graph& body = region.graph;
  optimize_whole(body, settings.optimize);
  optimize_part(body, settings.optimize);
  // In a loop of a definition, the indices are all our own.
  const bool is_users = owner.is("If") || owner.has("captured");
  if (settings.checks_indices && is_users) check_indices_on_host(body);
  std::vector<IntegerInput> integers;
  if (owner.has("symbols")) {
    const Shape& symbols = owner.sizes("symbols");
    size_t place = body.inputs().size() - symbols.size();
    for (const Size& symbol : symbols) integers.push_back({symbol, body.inputs()[place++]});
  }
  std::vector<std::string> names(body.outputs().size());
  for (size_t i = 0; i < names.size(); ++i) names[i] = "result_" + std::to_string(i);
  region.order = finish_standalone(body, names, integers, settings);
}

}  // namespace

std::vector<LayerOutcome> optimize_whole(Graph& graph, bool optimize,
                                         const Quantization& quantization) {
  passes::inspect(graph, "lowering");
  passes::run(graph, Stage::simplify, optimize);
  passes::run(graph, Stage::fuse, optimize);
  std::vector<LayerOutcome> layers = quantize(graph, quantization);
  if (!layers.empty()) passes::inspect(graph, "quantize");
  expand_definitions(graph);
  passes::inspect(graph, "definitions");
  passes::run(graph, Stage::simplify, optimize);
  const Target& target = graph.target();
  passes::run(graph,
              target.has_cuda_kernels()  ? Stage::cuda
              : target.has_cpu_kernels() ? Stage::cpu
                                         : Stage::portable,
              optimize);
  expand_definitions(graph);
  return layers;
}

void optimize_part(Graph& graph, bool optimize) {
  if (const Target& target = graph.target(); target.has_our_kernels()) {
    passes::inspect(graph, "splitting");
    passes::run(graph, target.has_cuda_kernels() ? Stage::cuda_kernels : Stage::cpu_kernels,
                optimize);
    return;
  }
  expand_primitives(graph);
  expand_views(graph);
  expand_primitives(graph);
  expand_views(graph);
  passes::inspect(graph, "onnx");
  passes::run(graph, Stage::simplify, optimize);
}

std::vector<Window> settle_outputs(Graph& graph, size_t first_free) {
  Builder b(graph);
  const auto copy = [&](Value value) {
    if (value.producer() != nullptr) graph.set_position(value.producer()->position);
    return graph.target().has_our_kernels() ? dense_copy(b, value)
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
    } else if (!has_own_buffer(window.buffer)) {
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

std::vector<Node*> finish(Graph& graph, const SymbolReader& read, const Settings& settings) {
  if (graph.target().has_our_kernels()) {
    reuse_assigned_buffers(graph);
    passes::inspect(graph, "reuse");
    fold_views(graph);
  }
  if (!graph.target().has_cuda_kernels()) {
    expand_sizes(graph, read);
    widen_dtypes(graph);
  }
  passes::print(graph, "finishing");
  std::vector<Node*> order = schedule(graph);
  for (const Node* node : order) {
    for (const auto& region : node->regions) finish_region(*node, *region, settings);
  }
  return order;
}

}  // namespace ortbridge::plan
