#include "plan/views.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "ir/window.h"
#include "ops/cuda/definitions.h"
#include "passes/copy.h"
#include "passes/pattern.h"
#include "schema/cuda_nodes.h"
#include "schema/view_table.h"

namespace ortbridge::plan {
namespace {

// One free size can be left for Reshape to work out, which saves computing it.
Value onnx_reshape(Builder& b, Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  Shape target = shape;
  const bool has_zero = std::ranges::count(shape, Size(0)) != 0;
  if (!has_zero && std::ranges::count(shape, false, &Size::is_constant) == 1) {
    *std::ranges::find(target, false, &Size::is_constant) = -1;
  }
  Attributes attributes;
  if (has_zero || !is_constant(target)) attributes["allowzero"] = 1;
  return b.onnx("Reshape", {x, b.sizes(target)}, {x.dtype(), shape}, attributes);
}

Value onnx_slice(Builder& b, const Node& view) {
  const int64_t axis = view.integer("axis");
  const int64_t step = view.integer("step");
  const Size& start = view.sizes("start")[0];
  const Size& whole = view.input(0).size(static_cast<int>(axis));
  const Size end = start + view.output().size(static_cast<int>(axis)) * step;
  // A bound that is a fixed distance from the end needs no symbol.
  const auto bound = [&](const Size& place) {
    const Size back = place - whole;
    if (place.is_constant() || !back.is_constant()) return b.sizes({place});
    return b.integers({back.value() < 0 ? back.value() : std::numeric_limits<int64_t>::max()});
  };
  return b.onnx("Slice",
                {view.input(0), bound(start), bound(end), b.integers({axis}),
                 step == 1 ? Value() : b.integers({step})},
                view.output().type());
}

Value onnx_strided(Builder& b, const Node& view) {
  const Value result = view.output();
  Value index = b.tensor(view.sizes("offset")[0], DType::int64);
  for (int d = 0; d < result.rank(); ++d) {
    index = index + b.iota(result.size(d), d, result.rank()) * view.sizes("strides")[d];
  }
  return b.onnx("Gather", {b.flatten(view.input(0)), index}, result.type());
}

Values onnx_view(Builder& b, const Node& view) {
  const Value x = view.input(0);
  const Type& type = view.output().type();
  if (view.is("view.transpose")) return {b.onnx("Transpose", {x}, type, view.attributes)};
  if (view.is("view.reshape")) return {onnx_reshape(b, x, type.shape)};
  if (view.is("view.slice")) return {onnx_slice(b, view)};
  if (view.is("view.expand")) return {b.onnx("Expand", {x, b.sizes(type.shape)}, type)};
  return {};
}

class Folder {
 public:
  explicit Folder(Graph& graph) : graph_(graph), b_(graph) {}

  void run() {
    const std::vector<Node*> nodes = graph_.nodes();
    for (const Node* node : nodes) {
      if (node->in_place) written_.insert(window_of(node->input(0)).buffer.id());
    }
    for (Node* node : nodes) {
      graph_.set_position(node->position);
      if (node->is_view() || node->removed ||
          (!node->outputs.empty() && is_worked_out(node->output())))
        continue;
      if (node->is_fused()) {
        fold(*node);
        continue;
      }
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        if (node->inputs[i]) graph_.set_input(*node, i, dense(node->inputs[i]));
      }
    }
  }

 private:
  bool is_worked_out(Value buffer) const {
    return graph_.target().has_cuda_kernels() && is_positions(buffer);
  }

  bool is_written(Value value) const { return written_.contains(window_of(value).buffer.id()); }

  Value copy_of(Value value) {
    Value& copy = copies_[value.id()];
    if (!copy) fold(*(copy = dense_copy(b_, value)).producer());
    return copy;
  }

  // Only our own nodes can be ordered before a write, so others read a copy of what is written.
  Value dense(Value value) {
    const Window window = window_of(value);
    const Node* source = window.buffer.producer();
    if (!window.is_whole() || is_written(value)) {
      return copy_of(value);
    }
    const bool is_view = source != nullptr && source->is_view();
    return onnx_reshape(b_, is_view ? copy_of(window.buffer) : window.buffer, value.shape());
  }

  void fold(Node& node) {
    Shape table;
    Values buffers{Value()};
    for (Value input : node.inputs) {
      if (!input) {
        table.emplace_back(kAbsentOperand);
        continue;
      }
      // Two writes that each read what the other overwrites, as in a swap, could not be ordered.
      if (node.in_place && is_written(input) &&
          window_of(input).buffer != window_of(node.input(0)).buffer) {
        input = copy_of(input);
      }
      Window window = window_of(input);
      const Node* source = window.buffer.producer();
      if (is_worked_out(window.buffer)) {
        table.emplace_back(kPositions);
        if (source->is("sizes")) window.offset = source->sizes("sizes")[0];
      } else {
        buffers.push_back(source != nullptr && source->is_view() ? copy_of(window.buffer)
                                                                 : window.buffer);
        if (window.is_whole() && window.sizes == window.buffer.shape()) {
          table.emplace_back(kWholeBuffer);
          continue;
        }
      }
      table.insert(table.end(), {input.rank(), window.offset});
      table.insert(table.end(), window.sizes.begin(), window.sizes.end());
      table.insert(table.end(), window.strides.begin(), window.strides.end());
    }
    if (graph_.target().has_cuda_kernels()) add_for_cuda(node, table);
    Value& shared = tables_[to_string(table)];
    if (!shared) shared = b_.sizes(table);
    buffers[0] = shared;
    if (node.in_place) return fold_in_place(node, buffers);
    graph_.set_inputs(node, buffers);
  }

  static void add_for_cuda(Node& node, Shape& table) {
    const auto varies = [](Value input) { return !is_constant(input.base().shape()); };
    const bool sizes_vary = !is_constant(table) || std::ranges::any_of(node.inputs, varies);
    node.attributes["sizes_vary"] = int64_t{sizes_vary};
    if (!node.has("numbers")) return;
    const Shape& numbers = node.sizes("numbers");
    table.emplace_back(kNumbers);
    table.insert(table.end(), numbers.begin(), numbers.end());
    node.attributes.erase("numbers");
  }

  // The output is the whole buffer. The readers of an effect see the operand's window of it.
  void fold_in_place(Node& node, const Values& buffers) {
    const Window window = window_of(node.input(0));
    const Node* source = buffers[1].producer();
    if (node.effect && source != nullptr && !source->in_place) {
      throw std::logic_error(node.name() + " would write a tensor that is not an input");
    }
    std::vector<Type> types = node.output_types();
    types[0] = buffers[1].type();
    Node& folded = graph_.add(node.op, buffers, types, node.attributes);
    if (node.effect) graph_.mark_effect(folded);
    folded.in_place = true;
    for (Value earlier : node.after) graph_.add_after(folded, earlier);
    Values outputs = folded.outputs;
    if (node.effect)
      outputs[0] = b_.strided(outputs[0], window.offset, window.sizes, window.strides);
    if (written_.contains(node.output().id())) written_.insert(folded.output().id());
    graph_.replace(node, outputs);
  }

  Graph& graph_;
  Builder b_;
  std::unordered_set<int> written_;
  std::unordered_map<int, Value> copies_;
  std::unordered_map<std::string, Value> tables_;
};

}  // namespace

void fold_views(Graph& graph) { Folder(graph).run(); }

void expand_views(Graph& graph) {
  rewrite_nodes(graph, "view.strided",
                [](Builder& b, Node& view) { return Values{onnx_strided(b, view)}; });
  rewrite_nodes(graph, onnx_view);
}

}  // namespace ortbridge::plan
