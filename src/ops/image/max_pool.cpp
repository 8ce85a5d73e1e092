// Max pooling of all kinds, its gradient, and unpooling.
#include <limits>

#include "ops/cuda/max_pool.h"
#include "ops/definition.h"
#include "ops/image/windows.h"
#include "ops/index/indexing.h"

namespace ortbridge {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value image_argument(Builder& b, const Call& call, std::string_view name) {
  return b.widen(batched(b, call.tensor(name), axes_in_name(call)));
}

Value as_result(Builder& b, const Call& call, Value image) {
  return call.result().shape.size() < image.rank() ? b.squeeze(image, 0) : image;
}

// Gives the maxima and their indices, channels first.
Values pool(Builder& b, FusedName op, const Values& operands, const Shape& sizes,
            const Attributes& attributes) {
  const Value x = operands[0];
  const Type type = channels_last_type(x.dtype(), x.size(0), sizes, x.size(1));
  const Values pooled = b.fused(op, operands, {type, {DType::int64, type.shape}}, attributes);
  return {channels_first(b, pooled[0]), channels_first(b, pooled[1])};
}

Values pool_by_sliding(Builder& b, const Call& call, const Shape& shape) {
  const int axes = axes_in_name(call);
  Attributes attributes = Sliding::of(call, axes).attributes();
  attributes["kernel_shape"] = per_axis(call, "kernel_size", axes);
  attributes["ceil_mode"] = call.integer("ceil_mode");
  return pool(b, "MaxPool", {image_argument(b, call, "self")}, last_sizes(shape, axes), attributes);
}

Values max_pool(Builder& b, const Call& call) {
  if (Values ours = max_pool_on_gpu(b, call); !ours.empty()) return ours;
  const Values pooled = pool_by_sliding(b, call, call.result().shape);
  return {as_result(b, call, pooled[0]), as_result(b, call, pooled[1])};
}

Values adaptive_max_pool(Builder& b, const Call& call) {
  const Shape sizes = last_sizes(call.result().shape, axes_in_name(call));
  const Values pooled =
      pool(b, "AdaptiveMaxPool", {image_argument(b, call, "self"), b.sizes(sizes)}, sizes, {});
  return {as_result(b, call, pooled[0]), as_result(b, call, pooled[1])};
}

Values unpool(Builder& b, const Call& call, Value values, Value indices, bool overwrite) {
  const Shape sizes = last_sizes(call.result().shape, axes_in_name(call));
  const Type type = channels_last_type(values.dtype(), values.size(0), sizes, values.size(1));
  const Value image =
      b.fused("Unpool", {values, indices, b.sizes(sizes)}, {type}, {{"overwrite", overwrite}})[0];
  return {as_result(b, call, channels_first(b, image))};
}

Values max_pool_backward(Builder& b, const Call& call) {
  if (Values ours = max_pool_on_gpu(b, call); !ours.empty()) return ours;
  const Value dy = image_argument(b, call, "grad_output");
  const Value indices = call.has("indices") ? image_argument(b, call, "indices")
                                            : pool_by_sliding(b, call, dy.shape())[1];
  return unpool(b, call, dy, indices, false);
}

Values max_unpool(Builder& b, const Call& call) {
  return unpool(b, call, image_argument(b, call, "self"), image_argument(b, call, "indices"), true);
}

Value first_largest(Builder& b, Value x) {
  Type type{DType::int64, x.shape()};
  type.shape.back() = 1;
  return b.onnx("ArgMax", {x}, type, {{"axis", -1}});
}

Value pick(Builder& b, Value x, Value indices) {
  return b.onnx("GatherElements", {x, indices}, {x.dtype(), indices.shape()}, {{"axis", -1}});
}

// `values` and `indices` are [..., taps], and the index -1 is no tap.
Values largest_of_taps(Builder& b, Value values, Value indices) {
  const Value exists = b.cast(b.ge(indices, 0), DType::float32);
  // Padding is as small as a number can be, so it wins only a tie, in which any tap is as good.
  Value tap = first_largest(b, values);
  tap = b.where(pick(b, exists, tap), tap, first_largest(b, exists));
  if (is_float(values.dtype())) {
    const Value nans = b.cast(b.isnan(values), DType::float32);
    const Value last_nan = first_largest(b, nans * (b.iota(nans.size(-1)) + 1));
    tap = b.where(pick(b, nans, last_nan), last_nan, tap);
  }
  return {b.squeeze(pick(b, values, tap), -1), b.squeeze(pick(b, indices, tap), -1)};
}

Values largest_in_windows(Builder& b, Value x, const Values& positions) {
  Shape plane = x.shape();
  plane[0] = plane[1] = 1;
  const Value indices = take_windows(b, b.reshape(b.iota(product(plane)), plane), positions, -1);
  const int bits = 8 * static_cast<int>(size_of(x.dtype()));
  const Operand least = is_float(x.dtype()) ? Operand(-kInfinity)
                        : x.dtype() == DType::uint8
                            ? Operand(0)
                            : Operand(static_cast<int64_t>(~0ULL << (bits - 1)));
  const Value values = take_windows(b, x, positions, least);
  const Values largest = largest_of_taps(b, values, b.expand(indices, values.shape()));
  return {channels_last(b, largest[0]), channels_last(b, largest[1])};
}

bool is_rectified(Value x) {
  const Node* relu = x.base().made_by("pointwise.max");
  return relu != nullptr && relu->input(1).scalar() >= 0.0;
}

// For x >= 0: NaN for each window that holds one, and else 0. ONNX Runtime runs this as one node in
// its blocked layout, where a test of each element would cost a sixth of a ResNet.
Value nans_in_windows(Builder& b, Value x, const Type& type, Attributes attributes) {
  Shape filter = shape_of(std::get<Integers>(*attributes.find("kernel_shape")));
  filter.insert(filter.begin(), {x.size(1), 1});
  attributes.erase("ceil_mode");
  attributes["group"] = x.size(1).value();
  return b.max(b.onnx("Conv", {x, b.full(filter, -1, x.dtype())}, type, attributes), 0);
}

Values max_pool_in_onnx(Builder& b, const Node& node) {
  const Value x = node.input(0);
  const bool wants_indices = node.outputs.size() > 1 && !node.output(1).users().empty();
  if (x.dtype() == DType::float32 && !wants_indices) {
    const Type type = channels_first(b, node.output()).type();
    if (is_rectified(x) && x.size(1).is_constant() && node.integer("ceil_mode", 0) == 0) {
      return {channels_last(b, b.onnx("MaxPool", {x}, type, node.attributes) +
                                   nans_in_windows(b, x, type, node.attributes))};
    }
    // ONNX Runtime's MaxPool skips NaN and never gives -inf, so a second one finds those.
    const Value marks = b.where(b.isnan(x), 2.0, b.cast(b.gt(x, -kInfinity), x.dtype()));
    const Value mark = b.onnx("MaxPool", {marks}, type, node.attributes);
    const Value special =
        b.where(b.gt(mark, 1), std::numeric_limits<double>::quiet_NaN(), -kInfinity);
    return {channels_last(
        b, b.where(b.eq(mark, 1), b.onnx("MaxPool", {x}, type, node.attributes), special))};
  }
  const Sliding sliding = Sliding::of(node);
  Values positions;
  for (int a = 0; a < sliding.axes(); ++a) {
    const Value all =
        sliding.positions(b, a, node.output().size(1 + a), node.integers("kernel_shape")[a]);
    positions.push_back(inside(b, all, x.size(2 + a)));
  }
  return largest_in_windows(b, x, positions);
}

Values adaptive_max_pool_in_onnx(Builder& b, const Node& node) {
  const Value x = node.input(0);
  Values positions;
  for (int d = 2; d < x.rank(); ++d)
    positions.push_back(adaptive_positions(b, x.size(d), node.output().size(d - 1)));
  return largest_in_windows(b, x, positions);
}

Values unpool_in_onnx(Builder& b, const Node& node) {
  const Value values = node.input(0);
  const Shape rows{values.size(0), values.size(1), product(image_sizes(values))};
  const Value zeros =
      b.zeros({values.dtype(), {rows[0], rows[1], product(channels_last_sizes(node.output()))}});
  const Value planes =
      scatter_elements(b, zeros, 2, b.reshape(node.input(1), rows), b.reshape(values, rows),
                       node.integer("overwrite") != 0 ? "none" : "add");
  return {channels_last(b, b.reshape(planes, channels_first(b, node.output()).shape()))};
}

// Each channel of each sample has windows of its own, placed by a random number for each axis.
Values fractional_max_pool(Builder& b, const Call& call) {
  const int axes = axes_in_name(call);
  const Value x = image_argument(b, call, "self");
  const Value samples = b.cast(call.tensor("random_samples"), x.dtype());
  unsupported_if(is_half(call.result().dtype),
                 "16-bit floats, in which PyTorch places the windows");
  const Integers kernel = per_axis(call, "kernel_size", axes);
  Shape shape{x.size(0), x.size(1)};
  Value indices = b.tensor(0, DType::int64);
  const int rank = 2 + 2 * axes;
  Shape planes(rank, 1);
  std::copy_n(shape.begin(), 2, planes.begin());
  for (int a = 0; a < axes; ++a) {
    const Size places = last_sizes(call.result().shape, axes)[a];
    const Size last = x.size(2 + a) - kernel[a];
    const Value sample =
        b.reshape(b.slice(b.select(samples, 2, axes == 2 ? 1 - a : a), 0, 0, x.size(0)), planes);
    const Value step = b.tensor(last, x.dtype()) / max(places - 1, 1);
    const Value place = b.iota(places, 2 + a, rank);
    const Value start =
        b.cast((place + sample) * step, DType::int64) - b.cast(sample * step, DType::int64);
    indices = indices * x.size(2 + a) + b.where(b.eq(place, places - 1), last, start) +
              b.iota(kernel[a], 2 + axes + a, rank);
    shape.push_back(places);
  }
  shape.push_back(product(shape_of(kernel)));
  const Value values =
      pick(b, b.reshape(x, {x.size(0), x.size(1), product(image_sizes(x))}),
           b.reshape(indices, {x.size(0), x.size(1), product(last_sizes(shape, axes + 1))}));
  const Values largest = largest_of_taps(b, b.reshape(values, shape), b.reshape(indices, shape));
  return {as_result(b, call, largest[0]), as_result(b, call, largest[1])};
}

const Lowering kMaxPool({"aten.max_pool2d_with_indices", "aten.max_pool3d_with_indices"}, max_pool);
const Lowering kAdaptiveMaxPool({"aten.adaptive_max_pool2d", "aten.adaptive_max_pool3d"},
                                adaptive_max_pool);
const Lowering kFractionalMaxPool({"aten.fractional_max_pool2d", "aten.fractional_max_pool3d"},
                                  fractional_max_pool);
const Lowering kMaxPoolBackward(
    {"aten.max_pool2d_backward", "aten.max_pool2d_with_indices_backward",
     "aten.max_pool3d_with_indices_backward", "aten.adaptive_max_pool2d_backward",
     "aten.adaptive_max_pool3d_backward", "aten.fractional_max_pool2d_backward",
     "aten.fractional_max_pool3d_backward"},
    max_pool_backward);
const Lowering kMaxUnpool({"aten.max_unpool2d", "aten.max_unpool3d"}, max_unpool);
const Define kMaxPoolDefinition("MaxPool",
                                {.standard = max_pool_in_onnx, .has_kernel = gives_float32});
const Define kAdaptiveDefinition("AdaptiveMaxPool", {.standard = adaptive_max_pool_in_onnx,
                                                     .has_kernel = gives_float32});
const Define kUnpoolDefinition("Unpool", {.standard = unpool_in_onnx, .has_kernel = gives_float32});

}  // namespace
}  // namespace ortbridge
