// The operators of ops/recurrent.py.
#include <cmath>

#include "ops/linear/matmul.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"
#include "schema/recurrent_cells.h"

namespace ortbridge {
namespace {

struct Weights {
  Value input, hidden, input_bias, hidden_bias;
};

struct Layer {
  const Cell& cell;
  Value x, start, batch_sizes;
  // One for each direction.
  std::vector<Weights> weights;
};

const Cell& cell_of(const Builder& b, const Call& call) {
  unsupported_if(b.target().has_cuda_kernels(), "a GPU");
  const Cell* cell = find_cell(call.text("cell"));
  unsupported_if(cell == nullptr, "this cell");
  return *cell;
}

Layer layer_of(Builder& b, const Call& call) {
  Layer layer{cell_of(b, call), b.widen(call.tensor("x")), b.widen(call.tensor("start")),
              call.tensor("batch_sizes")};
  const Values weights = call.tensors("weights");
  const Values biases = call.tensors("biases");
  for (size_t i = 0; i < weights.size(); i += 2) {
    const auto bias = [&](size_t at) { return biases.empty() ? Value() : b.widen(biases.at(at)); };
    layer.weights.push_back({weights[i], b.widen(weights.at(i + 1)), bias(i), bias(i + 1)});
  }
  return layer;
}

// ONNX Runtime's kernels have no other dtype, and keep nothing for a gradient.
bool suits_onnx(const Layer& layer) {
  return layer.x.dtype() == DType::float32 && !layer.batch_sizes && layer.cell.kind != Cell::relu &&
         layer.start.size(3).is_constant();
}

// With a first axis of 1, and with ONNX's order of the gates.
Value for_onnx(Builder& b, const Cell& cell, Value weight, const Size& units) {
  const Integers order = cell.kind == Cell::lstm  ? Integers{0, 3, 1, 2}
                         : cell.kind == Cell::gru ? Integers{1, 0, 2}
                                                  : Integers{0};
  Values gates;
  for (const int64_t gate : order)
    gates.push_back(b.slice(b.widen(weight), 0, units * gate, units));
  return b.unsqueeze(b.concat(gates, 0), 0);
}

// y as [steps, directions, batch, units], and the last states.
Values onnx_layer(Builder& b, const Layer& layer, Value x, Value start) {
  const Cell& cell = layer.cell;
  const Size& units = start.size(3);
  Values input, hidden, biases;
  for (const Weights& weights : layer.weights) {
    input.push_back(for_onnx(b, cell, weights.input, units));
    hidden.push_back(for_onnx(b, cell, weights.hidden, units));
    if (!weights.input_bias) continue;
    biases.push_back(b.concat({for_onnx(b, cell, weights.input_bias, units),
                               for_onnx(b, cell, weights.hidden_bias, units)},
                              1));
  }
  Values operands{x, b.concat(input, 0), b.concat(hidden, 0),
                  biases.empty() ? Value() : b.concat(biases, 0), Value()};
  std::vector<Type> types{{DType::float32, {x.size(0), start.size(1), x.size(1), units}}};
  for (int64_t state = 0; state < cell.states; ++state) {
    operands.push_back(b.select(start, 0, state));
    types.push_back(operands.back().type());
  }
  Attributes attributes{
      {"hidden_size", units.constant_part()},
      {"direction", std::string(layer.weights.size() == 2 ? "bidirectional" : "forward")}};
  if (cell.kind == Cell::gru) attributes["linear_before_reset"] = int64_t{1};
  const OpName op = cell.kind == Cell::lstm  ? OpName("LSTM")
                    : cell.kind == Cell::gru ? OpName("GRU")
                                             : OpName("RNN");
  const Values results = b.graph().add(op, operands, types, attributes).outputs;
  Values end;
  for (size_t i = 1; i < results.size(); ++i) end.push_back(b.unsqueeze(results[i], 0));
  return {results[0], b.concat(end, 0)};
}

// ONNX Runtime's LSTM and GRU clip a NaN to a number. It should spoil the rest of its sequence.
void restore_nans(Builder& b, const Layer& layer, Value& y, Value& end) {
  const auto nans_in = [&](Value x, const Integers& axes) {
    return sum(b, b.cast(b.isnan(x), DType::float32), axes, true);
  };
  const Value here = b.unsqueeze(b.min(nans_in(layer.x, {2}), 1), 1);
  const Value total = sum(b, here, {0}, true), at_start = nans_in(layer.start, {0, 3});
  Value met = cumsum(b, here, 0);
  if (layer.weights.size() == 2) met = b.concat({met, total - met + here}, 1);
  y = b.where(b.gt(met + at_start, 0), NAN, y);
  end = b.where(b.gt(total + at_start, 0), NAN, end);
}

Values in_onnx(Builder& b, const Call& call, const Layer& layer) {
  // ONNX Runtime ends the process if there is no step or no sequence, so it gets one.
  const auto lacking = [](const Size& size) { return size.at_least(1) ? Size(0) : less(size, 1); };
  const Size &steps = layer.x.size(0), &batch = layer.x.size(1);
  const Value x = b.pad(b.pad(layer.x, 0, 0, lacking(steps)), 1, 0, lacking(batch));
  const Values results = onnx_layer(b, layer, x, b.pad(layer.start, 2, 0, lacking(batch)));
  Value y = b.slice(b.slice(results[0], 0, 0, steps), 2, 0, batch);
  Value end = b.slice(results[1], 2, 0, batch);
  if (lacking(steps) != 0)
    end = b.where(b.tensor(lacking(steps), DType::boolean), layer.start, end);
  if (layer.cell.kind != Cell::tanh) restore_nans(b, layer, y, end);
  return {b.reshape(b.swap_axes(y, 1, 2), call.result().shape), end, b.zeros(call.result(2))};
}

// One product for all steps, over the rows in the order in which they lie in memory.
Value input_share(Builder& b, const Call& call, Value x, const Weights& weights) {
  const bool is_swapped = x.rank() == 3 && call.flag("batch_first");
  if (is_swapped) x = b.swap_axes(x, 0, 1);
  Shape shape = x.shape();
  shape.pop_back();
  const Value rows = b.reshape(x, {product(shape), x.size(-1)});
  shape.push_back(weights.input.size(0));
  const Value gates =
      b.reshape(matmul(b, rows, b.swap_axes(weights.input, 0, 1), weights.input_bias), shape);
  return is_swapped ? b.swap_axes(gates, 0, 1) : gates;
}

Values forward(Builder& b, const Call& call) {
  const Layer layer = layer_of(b, call);
  const bool saves = call.flag("saves");
  if (!b.target().has_cpu_kernels() && !saves && suits_onnx(layer)) return in_onnx(b, call, layer);
  Values inputs{layer.start, layer.batch_sizes};
  for (const Weights& weights : layer.weights) {
    inputs.insert(inputs.end(),
                  {input_share(b, call, layer.x, weights), weights.hidden, weights.hidden_bias});
  }
  std::vector<Type> types{{layer.x.dtype(), call.result().shape}, layer.start.type()};
  if (saves) types.push_back(call.result(2));
  Values results = b.fused("Recurrent", inputs, types, {{"cell", call.text("cell")}});
  if (!saves) results.push_back(b.zeros(call.result(2)));
  return results;
}

Values backward(Builder& b, const Call& call) {
  const Cell& cell = cell_of(b, call);
  Values inputs{b.widen(call.tensor("start")), call.tensor("batch_sizes")};
  for (const char* name : {"y", "saved", "dy", "dend"})
    inputs.push_back(b.widen(call.tensor(name)));
  for (const Value weight : call.tensors("weights")) inputs.push_back(b.widen(weight));
  std::vector<Type> types;
  for (size_t i = 0; i < call.result_count(); ++i) {
    types.push_back({inputs[0].dtype(), call.result(i).shape});
  }
  return b.fused("RecurrentGrad", inputs, types, {{"cell", std::string(cell.name)}});
}

const Lowering kForward({"ortbridge.recurrent"}, forward);
const Lowering kBackward({"ortbridge.recurrent_backward"}, backward);

}  // namespace
}  // namespace ortbridge
