// Sums of products that are more than one matrix product.
#include <algorithm>
#include <utility>

#include "ops/linear/matmul.h"
#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

Values addbmm(Builder& b, const Call& call) {
  const Value left = b.widen(call.tensor("batch1")), right = b.widen(call.tensor("batch2"));
  const Size depth = left.size(0) * left.size(2);
  const Value product = matmul(b, b.reshape(b.swap_axes(left, 0, 1), {left.size(1), depth}),
                               b.reshape(right, {depth, right.size(2)})) *
                        call.operand("alpha", left.dtype());
  const Value beta = call.operand("beta", left.dtype());
  return {beta.scalar() == 0.0 ? product : product + beta * b.widen(call.tensor("self"))};
}

// x * y summed over `axes`, which stay with size 1, as one batched matrix product.
Value contract(Builder& b, Value x, Value y, const Integers& axes) {
  Integers batch, rows, columns, inner;
  for (int d = 0; d < x.rank(); ++d) {
    const bool summed = std::ranges::count(axes, d) != 0;
    if (summed && x.size(d) == 1) y = sum(b, y, {d}, true);
    if (summed && y.size(d) == 1) x = sum(b, x, {d}, true);
    (summed ? inner : y.size(d) == 1 ? rows : x.size(d) == 1 ? columns : batch).push_back(d);
  }
  const auto matrices = [&](Value v, const Integers& first, const Integers& second,
                            const Integers& unit) {
    Integers order;
    Shape shape;
    for (const Integers* group : {&std::as_const(batch), &first, &second, &unit}) {
      order.insert(order.end(), group->begin(), group->end());
      shape.emplace_back(1);
      for (const int64_t d : *group) shape.back() = shape.back() * v.size(d);
    }
    shape.pop_back();
    return b.reshape(b.transpose(v, order), shape);
  };
  const Value product =
      matmul(b, matrices(x, rows, inner, columns), matrices(y, inner, columns, rows));
  Shape shape = broadcast(x.shape(), y.shape());
  for (const int64_t d : inner) shape[d] = 1;
  Integers order = batch;
  for (const Integers* group : {&rows, &columns, &inner}) {
    order.insert(order.end(), group->begin(), group->end());
  }
  return b.transpose(b.reshape(product, permuted(shape, order)), inverse_permutation(order));
}

// nn.Bilinear and its gradients.
Values trilinear(Builder& b, const Call& call) {
  Values factors;
  for (const std::string number : {"1", "2", "3"}) {
    Value x = call.tensor("i" + number);
    Integers added = call.integers("expand" + number);
    const int rank = x.rank() + static_cast<int>(added.size());
    for (int64_t& axis : added) axis = normal_axis(axis, rank);
    std::ranges::sort(added);
    for (const int64_t axis : added) x = b.unsqueeze(x, axis);
    factors.push_back(x);
  }
  Integers early, late;
  for (const int64_t given : call.integers("sumdim")) {
    const int axis = normal_axis(given, factors[2].rank());
    (factors[2].size(axis) == 1 ? early : late).push_back(axis);
  }
  const Value result = contract(b, contract(b, factors[0], factors[1], early), factors[2], late);
  return {b.reshape(result, call.result().shape)};
}

const Lowering kAddbmm({"aten.addbmm"}, addbmm);
const Lowering kTrilinear({"aten._trilinear"}, trilinear);

}  // namespace
}  // namespace ortbridge
