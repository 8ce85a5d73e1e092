#include "lowering/image/resample.h"

#include "lowering/definition.h"
#include "lowering/reduction.h"

namespace ortbridge {
namespace {

// Both work on the last axis.
Value gather_taps(Builder& b, Value x, const Taps& taps) {
  Value terms = take(b, x, x.rank() - 1, taps.positions, 0);
  if (taps.weights) terms = terms * taps.weights;
  return terms.size(-1) == 1 ? b.squeeze(terms, -1) : sum(b, terms, {x.rank()}, false);
}

Value scatter_taps(Builder& b, Value x, const Taps& taps, const Size& size) {
  Shape shape = x.shape();
  shape.push_back(taps.positions.size(1));
  Value terms = b.expand(b.unsqueeze(x, -1), shape);
  if (taps.weights) terms = terms * taps.weights;
  shape.pop_back();
  shape.back() = taps.positions.numel();
  return sum_at(b, b.reshape(terms, shape), b.flatten(taps.positions), size);
}

Values resample_in_onnx(Builder& b, const Node& node) {
  Value x = node.input(0);
  for (int d = x.rank() - 1; d >= 2; --d) {
    const Taps taps{node.input(2 * d - 2), node.input(2 * d - 1)};
    x = b.swap_axes(x, d, -1);
    x = node.integer("transposed") != 0 ? scatter_taps(b, x, taps, node.output().size(d - 1))
                                        : gather_taps(b, x, taps);
    x = b.swap_axes(x, d, -1);
  }
  return {channels_last(b, x)};
}

const Define kResample("Resample",
                       {.standard = resample_in_onnx, .has_kernel = [](const Node& node) {
                          return node.input(0).dtype() == DType::float32;
                        }});

}  // namespace

Value resample(Builder& b, Value x, const std::vector<Taps>& taps, const Shape& sizes,
               bool transposed) {
  Shape shape = sizes;
  shape.insert(shape.begin(), {x.size(0), x.size(1)});
  // Planes stay planes: each becomes an image of one channel.
  if (!is_channels_last(x)) {
    Shape planes = x.shape();
    planes[0] = x.size(0) * x.size(1);
    planes[1] = 1;
    x = b.reshape(x, planes);
  }
  Values operands{x, b.sizes(sizes)};
  for (const Taps& axis : taps) {
    operands.push_back(axis.positions);
    operands.push_back(axis.weights ? b.cast(axis.weights, x.dtype()) : Value());
  }
  const Type type = channels_last_type(x.dtype(), x.size(0), sizes, x.size(1));
  const Value y = b.fused("Resample", operands, {type}, {{"transposed", transposed}})[0];
  return b.reshape(x.size(1) == 1 ? y : channels_first(b, y), shape);
}

Value resample(Builder& b, const Call& call, int axes, const TapsOfAxis& taps_of) {
  const bool backward = call.has("grad_output");
  const Value x = b.widen(batched(b, call.tensor(backward ? "grad_output" : "self"), axes));
  const Shape sizes = last_sizes(call.result().shape, axes);
  std::vector<Taps> taps;
  for (int a = 0; a < axes; ++a) {
    taps.push_back(backward ? taps_of(a, sizes[a], x.size(2 + a))
                            : taps_of(a, x.size(2 + a), sizes[a]));
  }
  return b.reshape(resample(b, x, taps, sizes, backward), call.result().shape);
}

bool prefers_onnx_operator(const Builder& b, const Call& call, int axes) {
  return b.dialect() != Dialect::native && !call.has("grad_output") &&
         widened(call.result().dtype) == DType::float32 && call.result().shape.size() == axes + 2;
}

}  // namespace ortbridge
