// Recurrent and RecurrentGrad as a Loop for each direction, for what ONNX's own layers cannot do.
#include "ops/control/loop.h"
#include "ops/definition.h"
#include "ops/linear/matmul.h"
#include "schema/recurrent_cells.h"

namespace ortbridge {
namespace {

Value at_step(Builder& b, Value sequence, Value index) {
  return b.onnx("Gather", {sequence, index},
                {sequence.dtype(), {sequence.size(1), sequence.size(2)}});
}

// In the order in which a direction meets the steps, and back again.
Value in_order(Builder& b, Value sequence, int64_t direction) {
  if (direction == 0) return sequence;
  const Size& steps = sequence.size(0);
  return b.onnx("Gather", {sequence, (steps - 1) - b.iota(steps)}, sequence.type());
}

// What each step began with.
Value shifted(Builder& b, Value sequence, Value first) {
  return b.slice(b.concat({b.unsqueeze(first, 0), sequence}, 0), 0, 0, sequence.size(0));
}

Values split(Builder& b, Value x, int64_t count, const Size& units) {
  Values parts;
  for (int64_t i = 0; i < count; ++i) parts.push_back(b.slice(x, -1, units * i, units));
  return parts;
}

Value stack(Builder& b, Values parts) {
  for (Value& part : parts) part = b.unsqueeze(part, 0);
  return b.concat(parts, 0);
}

// [states, directions, ...], from each direction's hidden state and cell state.
Value stack_states(Builder& b, const Cell& cell, const Values& h, const Values& c) {
  return stack(b, cell.states == 2 ? Values{stack(b, h), stack(b, c)} : Values{stack(b, h)});
}

// Only an LSTM changes `c`.
struct Stepped {
  Value h, c, saved;
};

Stepped step(Builder& b, const Cell& cell, Value input, Value hidden, Value h, Value c) {
  const Size& units = h.size(1);
  if (cell.kind == Cell::lstm) {
    const Values sums = split(b, input + hidden, 4, units);
    const Value i = b.sigmoid(sums[0]), f = b.sigmoid(sums[1]), o = b.sigmoid(sums[3]);
    const Value g = b.tanh(sums[2]), next = f * c + i * g;
    return {o * b.tanh(next), next, b.concat({i, f, g, o, next}, 1)};
  }
  if (cell.kind == Cell::gru) {
    const Values x = split(b, input, 3, units), own = split(b, hidden, 3, units);
    const Value r = b.sigmoid(x[0] + own[0]), z = b.sigmoid(x[1] + own[1]);
    const Value n = b.tanh(x[2] + r * own[2]);
    return {(h - n) * z + n, c, b.concat({r, z, n, own[2]}, 1)};
  }
  const Value sum = input + hidden;
  return {cell.kind == Cell::tanh ? b.tanh(sum) : b.where(b.lt(sum, 0), 0, sum), c, {}};
}

Values forward_in_onnx(Builder& b, const Node& node) {
  unsupported_if(static_cast<bool>(node.input(1)), "packed sequences without our float32 kernel");
  const Cell& cell = *find_cell(node.text("cell"));
  const Value start = node.input(0);
  const bool saves = node.outputs.size() > 2 && cell.saved != 0;
  const auto body = [&](Builder& b, Value index, const Values& state) {
    const Value hidden = matmul(b, state[0], state[3], state[4]);
    const Stepped next = step(b, cell, at_step(b, state[2], index), hidden, state[0], state[1]);
    Values results{next.h, next.c, state[2], state[3], state[4], next.h};
    if (saves) results.push_back(next.saved);
    return results;
  };
  Values h, c, y, saved;
  for (int64_t d = 0; d < start.size(1).constant_part(); ++d) {
    const Value gates = node.input(2 + 3 * d), weight = node.input(3 + 3 * d);
    const Value bias = node.input(4 + 3 * d), own = b.select(start, 1, d);
    const Values results =
        repeat(b, gates.size(0),
               {b.select(own, 0, 0), b.select(own, 0, cell.states - 1), in_order(b, gates, d),
                b.swap_axes(weight, 0, 1), bias ? bias : b.zeros({start.dtype(), {gates.size(2)}})},
               body);
    h.push_back(results[0]);
    c.push_back(results[1]);
    y.push_back(in_order(b, results[5], d));
    if (saves) saved.push_back(in_order(b, results[6], d));
  }
  Values results{b.concat(y, 2), stack_states(b, cell, h, c)};
  if (node.outputs.size() > 2) {
    results.push_back(saves ? stack(b, saved) : b.zeros(node.output(2).type()));
  }
  return results;
}

struct Gradients {
  Value input, hidden;
  // Of the previous states, but for what passes through the weight.
  Value h, c;
};

// `kept` is what was saved, and then the previous state that the cell reads directly. A cell that
// saves nothing has only its result there.
Gradients differentiate(Builder& b, const Cell& cell, const Values& kept, Value dh, Value dc) {
  const auto through_sigmoid = [](Value gradient, Value y) { return gradient * y * (1 - y); };
  const auto through_tanh = [](Value gradient, Value y) { return gradient * (1 - y * y); };
  if (cell.kind == Cell::lstm) {
    const Value i = kept[0], f = kept[1], g = kept[2], o = kept[3], squashed = b.tanh(kept[4]);
    dc = dc + through_tanh(dh * o, squashed);
    const Value gates = b.concat({through_sigmoid(dc * g, i), through_sigmoid(dc * kept[5], f),
                                  through_tanh(dc * i, g), through_sigmoid(dh * squashed, o)},
                                 1);
    return {gates, gates, {}, dc * f};
  }
  if (cell.kind == Cell::gru) {
    const Value r = kept[0], z = kept[1], n = kept[2], dn = through_tanh(dh - dh * z, n);
    const Value dr = through_sigmoid(dn * kept[3], r), dz = through_sigmoid(dh * (kept[4] - n), z);
    return {b.concat({dr, dz, dn}, 1), b.concat({dr, dz, dn * r}, 1), dh * z, dc};
  }
  const Value y = kept[0];
  const Value gate = cell.kind == Cell::tanh ? through_tanh(dh, y) : b.where(b.le(y, 0), 0, dh);
  return {gate, gate, {}, dc};
}

Values backward_in_onnx(Builder& b, const Node& node) {
  unsupported_if(static_cast<bool>(node.input(1)), "packed sequences without our float32 kernel");
  const Cell& cell = *find_cell(node.text("cell"));
  const Value start = node.input(0);
  const Size& units = start.size(3);
  const auto body = [&](Builder& b, Value index, const Values& state) {
    const Values kept = split(b, at_step(b, state[2], index), cell.saved + 1, state[0].size(1));
    const Gradients of =
        differentiate(b, cell, kept, state[0] + at_step(b, state[3], index), state[1]);
    Values results{
        matmul(b, of.hidden, state[4], of.h), of.c, state[2], state[3], state[4], of.input};
    if (cell.kind == Cell::gru) results.push_back(of.hidden);
    return results;
  };
  Values dh, dc, previous, dgates, dhidden;
  for (int64_t d = 0; d < start.size(1).constant_part(); ++d) {
    const auto side = [&](int input) { return b.slice(node.input(input), 2, units * d, units); };
    const Value own = b.select(start, 1, d), dend = b.select(node.input(5), 1, d);
    const Value y = in_order(b, side(2), d), earlier = shifted(b, y, b.select(own, 0, 0));
    Value kept = y;
    if (cell.saved != 0) {
      const Value saved = in_order(b, b.select(node.input(3), 0, d), d);
      const Value state = cell.kind == Cell::gru ? earlier
                                                 : shifted(b, b.slice(saved, 2, units * 4, units),
                                                           b.select(own, 0, 1));
      kept = b.concat({saved, state}, 2);
    }
    const Values results =
        repeat(b, y.size(0),
               {b.select(dend, 0, 0), b.select(dend, 0, cell.states - 1), in_order(b, kept, 1),
                in_order(b, side(4), 1 - d), node.input(6 + d)},
               body);
    dh.push_back(results[0]);
    dc.push_back(results[1]);
    previous.push_back(in_order(b, earlier, d));
    dgates.push_back(in_order(b, results[5], 1 - d));
    if (cell.kind == Cell::gru) dhidden.push_back(in_order(b, results[6], 1 - d));
  }
  Values results{stack_states(b, cell, dh, dc), stack(b, previous), stack(b, dgates)};
  if (cell.kind == Cell::gru) results.push_back(stack(b, dhidden));
  return results;
}

const Define kForward("Recurrent", {.standard = forward_in_onnx, .has_kernel = gives_float32});
const Define kBackward("RecurrentGrad",
                       {.standard = backward_in_onnx, .has_kernel = gives_float32});

}  // namespace
}  // namespace ortbridge
