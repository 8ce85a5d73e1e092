// Finds the layers, and chooses a format for each.
#include "passes/quantize/quantize.h"

#include <algorithm>
#include <set>

#include "ir/window.h"
#include "ops/definition.h"
#include "ops/image/convolution.h"
#include "passes/quantize/layer.h"
#include "schema/weight_layouts.h"

namespace ortbridge {
namespace {

using quantization::Layer;
using Kind = Layer::Kind;

// Smaller weights cost accuracy, and save neither time nor memory.
constexpr int64_t kFewestWeights = 2048;
// Tables of positions and of types have fewer rows.
constexpr int64_t kFewestEmbeddings = 1000;

int64_t weights_in(const Layer& layer) { return layer.source.numel().value(); }

// The largest of the model's weights that `value` is computed from, if it is from no activation.
Value source_of(Value value, const Quantization& request) {
  Value largest;
  std::set<int> seen;
  for (Values pending{value}; !pending.empty();) {
    const Value next = pending.back();
    pending.pop_back();
    if (!next || !seen.insert(next.id()).second) continue;
    if (const Node* node = next.producer()) {
      if (!next.frozen() && !node->is_view() && !node->is("pointwise.cast")) return {};
      pending.insert(pending.end(), node->inputs.begin(), node->inputs.end());
    } else if (request.weights.contains(next.name()) && next.numel().is_constant() &&
               (!largest || next.numel().value() > largest.numel().value())) {
      largest = next;
    }
  }
  return largest;
}

std::optional<Layer> layer_at(Node& node, const Quantization& request) {
  if (node.outputs.size() != 1 || !is_float(node.output().dtype()) || node.output().frozen() ||
      node.has("format")) {
    return {};
  }
  const auto with = [&](Kind kind, int operand, int depth, int columns) -> std::optional<Layer> {
    const Value weight = node.input(operand), source = source_of(weight, request);
    if (!source || !is_constant({weight.size(depth), weight.size(columns)})) return {};
    return Layer{
        kind, &node, operand, source, weight.size(depth).value(), weight.size(columns).value()};
  };
  if (node.is("ortbridge.Gemm") || node.is("ortbridge.GroupedGemm")) {
    const auto usual = with(Kind::linear, 1, -2, -1);
    return usual ? usual : with(Kind::linear, 0, -1, -2);
  }
  if (node.is("ortbridge.Conv")) return with(Kind::convolution, conv::kWeight, 1, 0);
  const bool is_lookup = node.is("ortbridge.GatherSlices") && node.inputs.size() == 2 &&
                         node.input(0).rank() == 2 && node.integer("axis") == 0;
  return is_lookup ? with(Kind::embedding, 0, 1, 0) : std::nullopt;
}

bool is_one_matrix(Value weight) {
  const Node* cast = weight.made_by("pointwise.cast");
  const Window window = window_of(cast != nullptr ? cast->input(0) : weight);
  for (int d = 0; d < weight.rank() - 2; ++d) {
    if (window.sizes[d] != 1 && window.strides[d] != 0) return false;
  }
  return true;
}

// Completes "It stays as it is because...". Empty if nothing is in the way.
std::string obstacle(const Layer& layer, const Quantization& request) {
  const Node& node = *layer.node;
  const Value weight = node.input(layer.operand);
  const Target& target = weight.graph().target();
  if (const std::string& given = request.weights.at(layer.source.name()); !given.empty()) {
    return given;
  }
  if (!weight.frozen()) return "it may change between calls";
  if (weight.dtype() == DType::float64) return "it is float64";
  if (!is_float(layer.source.dtype())) return "it is quantized already";
  if (layer.kind == Kind::linear && (!node.is("ortbridge.Gemm") || !is_one_matrix(weight))) {
    return "it is a stack of matrices";
  }
  if (weights_in(layer) < kFewestWeights ||
      (layer.kind == Kind::embedding && layer.columns < kFewestEmbeddings)) {
    return "it is too small to gain";
  }
  if (request.format == "bfloat16") {
    if (is_half(layer.source.dtype())) return "it has 16 bits already";
    const bool is_slower = layer.kind == Kind::convolution && target.has_cpu_kernels() &&
                           (!target.features.bfloat16_matmuls || node.integer("group") != 1);
    return is_slower ? "this convolution is faster in float32 here" : "";
  }
  if (layer.kind == Kind::convolution && (node.integer("group") != 1 || node.has("transposed"))) {
    return "the convolution is grouped or transposed";
  }
  if (layer.depth < kGroupDepth / 2 || layer.columns < kPanelWidth) {
    return "it has fewer than 32 inputs or 16 outputs";
  }
  return "";
}

// A net's first convolutions see the picture's large, even areas beside its faint edges. They hold
// next to none of the weights, and can add more error than all the others.
void spare_first_convolutions(std::vector<Layer>& layers) {
  constexpr double kShare = 0.01;
  double left = 0;
  for (const Layer& layer : layers) left += kShare * weights_in(layer);
  for (Layer& layer : layers) {
    left -= weights_in(layer);
    if (left < 0) return;
    if (layer.kind != Kind::convolution || !layer.format.starts_with("int")) continue;
    layer.format.clear();
    layer.reason = "it is among the first convolutions, which suffer most";
  }
}

// int4 keeps an eighth of the weights in int8. Rounding harms a layer about equally whatever its
// size, so the small ones gain most for their bits. So do the last ones, as little follows them
// that could absorb their error.
void widen_those_that_suffer(std::vector<Layer>& layers) {
  constexpr double kShare = 0.12, kLast = 0.07, kWeightOfLast = 16;
  std::vector<std::pair<double, Layer*>> by_cost;
  const auto widen = [&](const Layer& chosen, const char* reason) {
    for (Layer& layer : layers) {
      if (layer.source != chosen.source || layer.format != "int4") continue;
      layer.format = "int8";
      layer.reason = reason;
    }
  };
  for (const Layer& layer : layers) {
    const bool has_vocabulary = layer.kind == Kind::linear && layer.columns >= kFewestEmbeddings &&
                                layer.columns >= 12 * layer.depth;
    if (layer.kind == Kind::embedding || has_vocabulary) widen(layer, "it spans a vocabulary");
  }
  std::set<int> seen;
  double total = 0;
  for (Layer& layer : layers) {
    if (layer.format != "int4" || !seen.insert(layer.source.id()).second) continue;
    by_cost.emplace_back(total + weights_in(layer) / 2.0, &layer);
    total += weights_in(layer);
  }
  for (auto& [cost, layer] : by_cost) {
    cost = weights_in(*layer) / (total - cost < kLast * total ? kWeightOfLast : 1);
  }
  // Among equals the later come first.
  std::ranges::reverse(by_cost);
  std::ranges::stable_sort(by_cost, {}, [](const auto& entry) { return entry.first; });
  double left = kShare * total;
  for (const auto& [cost, layer] : by_cost) {
    if (weights_in(*layer) > left) continue;
    left -= weights_in(*layer);
    widen(*layer, "it would suffer most from 4 bits");
  }
}

}  // namespace

std::vector<LayerOutcome> quantize(Graph& graph, const Quantization& request) {
  if (request.format.empty()) return {};
  std::vector<Layer> layers;
  for (Node* node : graph.nodes()) {
    if (std::optional<Layer> layer = layer_at(*node, request)) {
      layer->reason = obstacle(*layer, request);
      if (layer->reason.empty()) layer->format = request.format;
      layers.push_back(*layer);
    }
  }
  std::ranges::stable_sort(layers, {}, [](const Layer& layer) { return layer.node->position; });
  spare_first_convolutions(layers);
  widen_those_that_suffer(layers);

  Builder b(graph);
  std::vector<LayerOutcome> outcomes;
  for (const Layer& layer : layers) {
    outcomes.push_back({layer.source.name(), weights_in(layer), layer.format, layer.reason});
    if (layer.format.empty()) continue;
    graph.set_position(layer.node->position);
    const Value result = graph.target().has_cpu_kernels() ? with_our_kernels(b, layer)
                                                          : with_onnx_operators(b, layer);
    graph.replace(*layer.node, {conform(b, result, layer.node->output().type(), "quantize")});
  }
  return outcomes;
}

}  // namespace ortbridge
