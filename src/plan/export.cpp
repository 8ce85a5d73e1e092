#include "plan/export.h"

#include <algorithm>
#include <set>

#include "ops/lower.h"
#include "plan/pipeline.h"
#include "plan/prologue.h"
#include "plan/standalone.h"

namespace ortbridge::plan {
namespace {

using Kind = aten::Variable::Kind;

// Our kernels take their sizes from the graph and not from the inputs, so an input whose size
// disagrees with another's would be read wrongly.
void check_sizes(Builder& b, Value input, std::set<std::string>& symbols) {
  for (int axis = 0; axis < input.rank(); ++axis) {
    const Size& size = input.size(axis);
    const std::optional<std::string> symbol = size.linear_symbol();
    const bool is_first = symbol && symbols.insert(*symbol).second;
    if (size.is_constant() || (is_first && size.terms()[0].coefficient == 1)) continue;
    b.check(b.eq(measured_size(input, axis), b.sizes({size})),
            "dimension " + std::to_string(axis) + " of the input " + input.name() +
                " does not fit the sizes that the model was exported for");
  }
}

std::vector<IntegerInput> lower_all(const aten::Graph& source,
                                    const std::vector<std::string>& input_names, Graph& graph) {
  Builder b(graph);
  Values values(source.values.size());
  std::vector<IntegerInput> integers;
  std::set<std::string> symbols;
  for (size_t i = 0; i < source.inputs.size(); ++i) {
    const int id = source.inputs[i];
    const aten::Variable& input = source.values[id];
    if (input.kind == Kind::tensor) {
      values[id] = graph.add_input(input_names.at(i), input.type, input.frozen);
      check_sizes(b, values[id], symbols);
    } else if (input.kind == Kind::integer) {
      integers.push_back({input.integer, graph.add_input(input_names.at(i), {DType::int64, {}})});
    } else {
      throw Unsupported("the input " + input_names.at(i) + ", which is " + input.description);
    }
  }
  const Lowerer lowerer(source);
  for (int node = 0; node < source.nodes.size(); ++node) lowerer.lower(b, node, values);
  for (const int id : source.outputs) {
    const aten::Variable& output = source.values.at(id);
    graph.add_output(output.kind == Kind::integer ? b.tensor(output.integer, DType::int64)
                                                  : values[id]);
  }
  return integers;
}

// ONNX Runtime folds the standard operators itself when it loads a model, so the only gain in
// folding one here is a simpler file. That is not worth a larger one.
bool keeps_file_small(const Node& node) {
  constexpr uint64_t kSlack = 16 << 10;
  // A runtime looks for this node to choose an integer kernel.
  if (node.is("DequantizeLinear")) return false;
  uint64_t freed = kSlack;
  for (Value input : node.inputs) {
    if (input && input.users().size() == 1) freed += onnx::byte_count(input.type());
  }
  uint64_t added = 0;
  for (Value output : node.outputs) added += onnx::byte_count(output.type());
  return node.is("Constant") || added <= freed;
}

// These must be folded, though some of them make a tensor larger.
std::set<const Node*> nodes_that_quantize(Graph& graph) {
  std::set<const Node*> found;
  const std::vector<Node*> nodes = graph.nodes();
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if (!gives_stored_weight(**node) && !found.contains(*node)) continue;
    found.insert(*node);
    for (const Node* earlier : (*node)->dependencies()) found.insert(earlier);
  }
  return found;
}

// Copies what `value` depends on into the builder's graph.
Value extract(Builder& b, Value value, std::map<int, Value>& copies) {
  if (!value || copies.contains(value.id())) return value ? copies[value.id()] : value;
  const Node* node = value.producer();
  if (node == nullptr)
    return copies[value.id()] = b.graph().add_input(value.name(), value.type(), true);
  Values inputs;
  for (Value input : node->inputs) inputs.push_back(extract(b, input, copies));
  const Values outputs = b.rebuild(*node, inputs);
  for (Value output : node->outputs) copies[output.id()] = outputs[output.index()];
  return copies[value.id()];
}

Export::Weight prepared_weight(Value value) {
  Graph graph(value.graph().target());
  Builder b(graph);
  std::map<int, Value> copies;
  graph.add_output(extract(b, value, copies));
  optimize_part(graph, true);
  const std::vector<Node*> order = finish_standalone(graph, {"prepared weight"});
  Export::Weight weight{.recipe = onnx::write_model(graph, order, {.inner_shapes = false})};
  for (Value input : graph.inputs()) weight.sources.push_back(input.name());
  return weight;
}

}  // namespace

std::vector<Refusal> export_refusals(const aten::Graph& graph, const Target& target) {
  const Lowerer lowerer(graph);
  std::vector<Refusal> refusals;
  for (int node = 0; node < graph.nodes.size(); ++node) {
    std::string reason = graph.nodes[node].kind == aten::Node::Kind::python
                             ? "needs Python"
                             : lowerer.refusal(node, target);
    if (!reason.empty()) refusals.push_back({node, std::move(reason)});
  }
  return refusals;
}

Export::Export(const aten::Graph& source, const Target& target,
               const std::vector<std::string>& input_names,
               const std::vector<std::string>& output_names,
               std::map<std::string, std::string> size_names, uint64_t largest_model,
               const Quantization& quantization)
    : graph_(std::make_unique<Graph>(target)),
      settings_{!target.has_cpu_kernels(), std::move(size_names)} {
  const std::vector<IntegerInput> integers = lower_all(source, input_names, *graph_);
  layers_ = optimize_whole(*graph_, true, quantization);
  const size_t prepared_from = graph_->inputs().size();
  std::unique_ptr<Graph> prologue;
  if (target.has_cpu_kernels()) {
    prologue = split_prologue(*graph_);
    optimize_part(*graph_, true);
  } else {
    optimize_part(*graph_, true);
    const std::set<const Node*> rounding = nodes_that_quantize(*graph_);
    prologue = split_prologue(*graph_, [&](const Node& node) {
      return rounding.contains(&node) || keeps_file_small(node);
    });
  }
  order_ = finish_standalone(*graph_, output_names, integers);
  collect_weights(prologue.get(), prepared_from);
  place_weights(largest_model);
}

void Export::collect_weights(Graph* prologue, size_t prepared_from) {
  for (size_t i = 0; i < graph_->inputs().size(); ++i) {
    const Value input = graph_->inputs()[i];
    if (!input.frozen()) continue;
    if (input.users().empty()) {
      graph_->set_name(input, "");
      continue;
    }
    Weight weight{.sources = {input.name()}};
    if (i >= prepared_from) {
      weight = prepared_weight(prologue->outputs()[i - prepared_from]);
      const std::string origin = weight.sources.empty() ? "constant" : weight.sources[0];
      graph_->set_name(input, origin + "/" + input.name());
    }
    weight.name = input.name();
    weight.bytes = onnx::byte_count(input.type());
    weights_.push_back(std::move(weight));
    stored_.push_back({input});
  }
}

void Export::place_weights(uint64_t largest_model) {
  // Shape inference reads small tensors, and only those inside the model.
  constexpr uint64_t kSmallestExternal = 1024;
  // ONNX Runtime maps the file into memory, by pages.
  constexpr uint64_t kAlignment = 4096;
  uint64_t total = 0;
  for (const std::string& piece : pieces("")) total += piece.size();
  for (const Weight& weight : weights_) total += weight.bytes;
  if (total <= largest_model) return;
  uint64_t end = 0;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (weights_[i].bytes < kSmallestExternal) continue;
    const uint64_t offset = (end + kAlignment - 1) / kAlignment * kAlignment;
    weights_[i].offset = stored_[i].offset = offset;
    end = offset + weights_[i].bytes;
  }
}

std::vector<std::string> Export::pieces(const std::string& external_file) const {
  return onnx::write_model_in_pieces(*graph_, order_, settings_, stored_, external_file);
}

}  // namespace ortbridge::plan
