#include "ops/image/resample.h"

#include "ops/definition.h"
#include "ops/reduce/reduction.h"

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

Value source_of(const Call& call) {
  return call.tensor(call.has("grad_output") ? "grad_output" : "self");
}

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
  const Value x = b.widen(batched(b, source_of(call), axes));
  const Shape sizes = last_sizes(call.result().shape, axes);
  std::vector<Taps> taps;
  for (int a = 0; a < axes; ++a) {
    taps.push_back(backward ? taps_of(a, sizes[a], x.size(2 + a))
                            : taps_of(a, x.size(2 + a), sizes[a]));
  }
  return b.reshape(resample(b, x, taps, sizes, backward), call.result().shape);
}

bool outgrows_tensors(const Call& call, int axis_from_end) {
  constexpr int64_t kShort = 1 << 15, kManyRows = 32;
  Shape others = call.result().shape;
  const auto axis = others.end() - 1 - axis_from_end;
  const bool is_short = Size(kShort).at_least(*axis) &&
                        Size(kShort).at_least(source_of(call).size(-1 - axis_from_end));
  others.erase(axis);
  return !is_short && !product(others).at_least(kManyRows);
}

std::optional<int> long_line(const Builder& b, const Call& call, int axes) {
  if (!b.target().has_cpu_kernels() || widened(call.result().dtype) != DType::float32) return {};
  const Shape made = last_sizes(call.result().shape, axes);
  const Shape given = last_sizes(source_of(call).shape(), axes);
  for (int a = 0; a < axes; ++a) {
    if (made[a] == product(made) && given[a] == product(given) &&
        outgrows_tensors(call, axes - 1 - a))
      return a;
  }
  return {};
}

Value resample_line(Builder& b, const Call& call, int axes, Attributes attributes, Value step) {
  const Value x = b.widen(source_of(call));
  const Shape& shape = call.result().shape;
  const Size rows = product({shape.begin(), shape.end() - axes});
  const Size given = product(last_sizes(x.shape(), axes)), made = product(last_sizes(shape, axes));
  attributes["transposed"] = call.has("grad_output");
  const Values operands{b.reshape(x, {rows, given}), b.sizes({made}), step};
  return b.reshape(b.fused("ResampleLine", operands, {{x.dtype(), {rows, made}}}, attributes)[0],
                   shape);
}

bool prefers_onnx_operator(const Builder& b, const Call& call, int axes) {
  return !b.target().has_cpu_kernels() && !call.has("grad_output") &&
         widened(call.result().dtype) == DType::float32 && call.result().shape.size() == axes + 2;
}

}  // namespace ortbridge
