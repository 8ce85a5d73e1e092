// Distances between all pairs of points.
#include <cmath>

#include "ops/definition.h"
#include "ops/index/indexing.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// [B, M, N, D]
Value differences(Builder& b, const Node& node) {
  return b.unsqueeze(node.input(0), 2) - b.unsqueeze(node.input(1), 1);
}

Values distances_in_onnx(Builder& b, const Node& node) {
  const double p = node.input(2).scalar().value();
  const Value gaps = b.abs(differences(b, node));
  if (p == 0) return {sum(b, b.min(b.ceil(gaps), 1), {-1})};
  if (std::isinf(p)) return {amax(b, gaps, {-1})};
  return {b.pow(sum(b, b.pow(gaps, p), {-1}), 1 / p)};
}

Values gradient_in_onnx(Builder& b, const Node& node) {
  const double p = node.input(2).scalar().value();
  if (p == 0) return {b.zeros(node.output().type())};
  const Value difference = differences(b, node);
  const Value length = b.unsqueeze(node.input(3), -1);
  const Value size = std::isinf(p) ? b.cast(b.eq(b.abs(difference), length), length.dtype())
                                   : b.pow(b.abs(difference) / length, p - 1);
  const Value slope =
      b.where(b.eq(difference, 0) | b.eq(length, 0), 0, b.copysign(size, difference));
  return {sum(b, slope * b.unsqueeze(node.input(4), -1), {2})};
}

const Define kDistances("Distances", {.standard = distances_in_onnx, .has_kernel = always});
const Define kDistancesGrad("DistancesGrad", {.standard = gradient_in_onnx, .has_kernel = always});

// x, y and p as the kernels take them. `like` has the batch dimensions and two more.
Values operands(Builder& b, const Call& call, Value x, Value y, const Shape& like) {
  unsupported_if(is_half(x.dtype()) || x.dtype() != y.dtype(), "this dtype");
  const auto stacked = [&](Value points) {
    Shape shape(like.begin(), like.end() - 2);
    const Shape flat{product(shape), points.size(-2), points.size(-1)};
    shape.insert(shape.end(), flat.begin() + 1, flat.end());
    return b.reshape(b.expand(points, shape), flat);
  };
  return {stacked(x), stacked(y), b.tensor(call.real("p"), DType::float64)};
}

Shape pairs(const Values& points) {
  return {points[0].size(0), points[0].size(1), points[1].size(1)};
}

Value distances(Builder& b, const Values& points) {
  return b.fused("Distances", points, {{points[0].dtype(), pairs(points)}})[0];
}

Values gradient(Builder& b, const Call& call, Values inputs, Value lengths, Value weights) {
  const Shape shape = pairs(inputs);
  inputs.push_back(b.reshape(lengths, shape));
  inputs.push_back(b.reshape(weights, shape));
  return {b.reshape(b.fused("DistancesGrad", inputs, {inputs[0].type()})[0], call.result().shape)};
}

Values cdist(Builder& b, const Call& call) {
  const Shape& shape = call.result().shape;
  const Values points = operands(b, call, call.tensor("x1"), call.tensor("x2"), shape);
  return {b.reshape(distances(b, points), shape)};
}

Values cdist_backward(Builder& b, const Call& call) {
  const Value lengths = call.tensor("cdist");
  if (lengths.numel() == 0) return {b.zeros(call.result())};
  return gradient(b, call, operands(b, call, call.tensor("x1"), call.tensor("x2"), lengths.shape()),
                  lengths, call.tensor("grad"));
}

Values pdist(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Value above = b.flatten(b.lt(b.iota(x.size(0), 0, 2), b.iota(x.size(0))));
  const Value places = b.flatten(true_coordinates(b, above, call.result().shape[0]));
  return {
      gather_elements(b, b.flatten(distances(b, operands(b, call, x, x, x.shape()))), 0, places)};
}

Values pdist_backward(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Size& n = x.size(0);
  if (n == 1) return {b.zeros(x.type())};
  const Value i = b.min(b.iota(n, 0, 2), b.iota(n)), j = b.max(b.iota(n, 0, 2), b.iota(n));
  // The diagonal may read any pair, as its differences are 0.
  const Value places = b.flatten(b.max(i * (2 * n - 3 - i) / 2 + j - 1, 0));
  return gradient(b, call, operands(b, call, x, x, x.shape()),
                  gather_elements(b, call.tensor("pdist"), 0, places),
                  gather_elements(b, call.tensor("grad"), 0, places));
}

const Lowering kCdist({"aten._cdist_forward"}, cdist);
const Lowering kCdistBackward({"aten._cdist_backward"}, cdist_backward);
const Lowering kPdist({"aten._pdist_forward"}, pdist);
const Lowering kPdistBackward({"aten._pdist_backward"}, pdist_backward);

}  // namespace
}  // namespace ortbridge
