// ATen's operators that read or write at the places that a tensor of indices names.
#include "ops/index/indexing.h"

#include <algorithm>
#include <cmath>

#include "ops/reduce/reduction.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

// To these operators a tensor of rank 0 is a vector of one element.
Value at_least_1d(Builder& b, Value x) { return x.rank() == 0 ? b.flatten(x) : x; }

// On a GPU, a scatter adds in another order at each run. Eager's kernel for these sorts the
// indices.
void leave_sorting_to_torch(Builder& b) { unsupported_if(b.target().has_cuda_kernels(), "a GPU"); }

Values embedding(Builder& b, const Call& call) {
  return {gather_slices(b, call.tensor("weight"), 0, {call.tensor("indices")})};
}

Values embedding_backward(Builder& b, const Call& call) {
  leave_sorting_to_torch(b);
  const Value index = call.tensor("indices");
  const Size count = call.size("num_weights");
  const int64_t padding = call.integer("padding_idx");
  Value grad = b.widen(call.tensor("grad_output"));
  if (call.flag("scale_grad_by_freq")) {
    const Value uses = sum_into_rows(b, b.full(index.shape(), 1, grad.dtype()), index, count);
    grad = grad / b.unsqueeze(gather_slices(b, uses, 0, {index}), -1);
  }
  return {
      sum_into_rows(b, grad, index, count, padding < 0 ? std::nullopt : std::optional(padding))};
}

Values embedding_renorm(Builder& b, const Call& call) {
  const Value table = call.tensor("self"), index = b.flatten(call.tensor("indices"));
  const Value rows = gather_slices(b, table, 0, {index}, Negative::wraps);
  const Value norms = vector_norm(b, rows, call.real("norm_type"), {1}, true);
  const double limit = call.real("max_norm");
  const Value scaled = rows * b.where(b.gt(norms, limit), limit / (norms + 1e-7), 1);
  return {scatter_slices(b, table, 0, {index}, scaled, "none", Negative::wraps)};
}

Values index_select(Builder& b, const Call& call) {
  const Value x = at_least_1d(b, call.tensor("self"));
  const Value y =
      gather_slices(b, x, call.axis("dim", x.rank()), {b.flatten(call.tensor("index"))});
  return {b.reshape(y, call.result().shape)};
}

Values take(Builder& b, const Call& call) {
  return {
      gather_slices(b, b.flatten(call.tensor("self")), 0, {call.tensor("index")}, Negative::wraps)};
}

Values put(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Value y = scatter_slices(b, b.flatten(x), 0, {b.flatten(call.tensor("index"))},
                                 b.flatten(call.tensor("source")),
                                 call.flag("accumulate") ? "add" : "none", Negative::wraps);
  return {b.reshape(y, x.shape())};
}

Values gather(Builder& b, const Call& call) {
  const Value x = at_least_1d(b, call.tensor("self"));
  return {gather_elements(b, x, call.axis("dim", x.rank()), at_least_1d(b, call.tensor("index")))};
}

bool is_mask(Value index) {
  return index && (index.dtype() == DType::boolean || index.dtype() == DType::uint8);
}

// NumPy's advanced indexing, with the indexed axes brought together.
struct Subscript {
  // `count` is the number of true elements in a mask, if it is known.
  Subscript(Builder& b, Value tensor, const Values& given, const std::optional<Size>& count) {
    Integers indexed, others;
    int next = 0;
    for (const Value index : given) {
      if (!index) {
        others.push_back(next++);
      } else if (is_mask(index)) {
        const Value coordinates = true_coordinates(b, index, count);
        for (int d = 0; d < index.rank(); ++d) {
          unsupported_if(next >= tensor.rank(), "this number of indices");
          if (index.size(d) != tensor.size(next)) {
            b.check(b.eq(index.size(d), tensor.size(next)),
                    "a mask must match the indexed tensor's shape");
          }
          indices.push_back(b.select(coordinates, 0, d));
          indexed.push_back(next++);
        }
      } else {
        indices.push_back(index);
        indexed.push_back(next++);
      }
    }
    unsupported_if(indexed.empty() || next > tensor.rank(), "this number of indices");
    while (next < tensor.rank()) others.push_back(next++);
    // Axes that are apart move to the front.
    const bool together = indexed.back() - indexed.front() + 1 == std::ssize(indexed);
    axis = together ? static_cast<int>(indexed.front()) : 0;
    order = others;
    order.insert(order.begin() + axis, indexed.begin(), indexed.end());
    x = b.transpose(tensor, order);
  }

  Value x;
  Integers order;
  int axis;
  Values indices;
};

Values index(Builder& b, const Call& call) {
  const Values given = call.tensors("indices");
  // A lone mask's count is a size of the result.
  std::optional<Size> count;
  if (std::ranges::count_if(given, [](Value v) { return static_cast<bool>(v); }) == 1) {
    const auto mask = std::ranges::find_if(given, is_mask);
    if (mask != given.end()) count = call.result().shape.at(mask - given.begin());
  }
  const Subscript at(b, call.tensor("self"), given, count);
  return {gather_slices(b, at.x, at.axis, at.indices, Negative::wraps)};
}

// x[mask] = one value, which needs no indices. Null for any other assignment.
Value fill_where(Builder& b, Value x, const Values& given, Value value, bool accumulate) {
  const auto mask = std::ranges::find_if(given, is_mask);
  if (value.numel() != 1 || mask == given.end() ||
      std::ranges::count(given, Value()) + 1 != std::ssize(given)) {
    return {};
  }
  const auto first = mask - given.begin();
  if (first + mask->rank() > x.rank() ||
      !std::equal(mask->shape().begin(), mask->shape().end(), x.shape().begin() + first)) {
    return {};
  }
  Shape shape = mask->shape();
  shape.resize(x.rank() - first, 1);
  value = b.cast(b.reshape(value, {}), x.dtype());
  return b.where(b.reshape(*mask, shape), accumulate ? x + value : value, x);
}

Values index_put(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Values given = call.tensors("indices");
  const bool accumulate = call.flag("accumulate");
  Value values = call.tensor("values");
  if (const Value filled = fill_where(b, x, given, values, accumulate)) return {filled};
  if (accumulate) leave_sorting_to_torch(b);
  while (values.rank() > 0 && values.size(0) == 1) values = b.squeeze(values, 0);
  const Subscript at(b, x, given, std::nullopt);
  const Value y = scatter_slices(b, at.x, at.axis, at.indices, values, accumulate ? "add" : "none",
                                 Negative::wraps);
  return {b.transpose(y, inverse_permutation(at.order))};
}

Values index_fill(Builder& b, const Call& call) {
  const Value x = at_least_1d(b, call.tensor("self"));
  return {scatter_slices(b, x, call.axis("dim", x.rank()), {b.flatten(call.tensor("index"))},
                         call.operand("value", x.dtype()), "none", Negative::wraps)};
}

// What leaves every value as it is under a reduction.
Value identity_of(Builder& b, const std::string& reduction, DType dtype) {
  if (reduction == "add" || reduction == "mul") return b.tensor(reduction == "mul", dtype);
  const bool lowest = reduction == "max";
  if (is_float(dtype)) return b.tensor(lowest ? -HUGE_VAL : HUGE_VAL, dtype);
  if (dtype == DType::boolean || dtype == DType::uint8) return b.tensor(lowest ? 0 : 255, dtype);
  const int64_t highest = INT64_MAX >> (64 - 8 * size_of(dtype));
  return b.tensor(lowest ? -highest - 1 : highest, dtype);
}

// Writes `values` into a tensor at a call's indices, under a reduction.
using Write = std::function<Value(Value into, Value values, const std::string& reduction)>;

// What the arguments `reduce` and `include_self` ask for.
Value reduce_into(Builder& b, const Call& call, Value x, Value values, const Write& write) {
  static const std::map<std::string, std::string> kReductions{
      {"add", "add"},      {"sum", "add"},  {"mean", "add"}, {"prod", "mul"},
      {"multiply", "mul"}, {"amax", "max"}, {"amin", "min"}};
  const auto found = kReductions.find(call.text("reduce"));
  unsupported_if(found == kReductions.end(), "this reduction");
  const bool with_self = !call.has("include_self") || call.flag("include_self");
  if (!with_self) x = write(x, identity_of(b, found->second, x.dtype()), "none");
  const Value y = write(x, values, found->second);
  if (found->first != "mean") return y;
  const Value one = b.tensor(1, y.dtype());
  Value count = write(b.full(x.shape(), with_self, y.dtype()), one, "add");
  count = b.where(b.eq(count, 0), one, count);
  return is_float(y.dtype()) ? y / count : b.floor_div(y, count);
}

Values index_write(Builder& b, const Call& call) {
  const Value x = at_least_1d(b, call.tensor("self"));
  const int axis = call.axis("dim", x.rank());
  const Value index = b.flatten(call.tensor("index"));
  const Value source = at_least_1d(b, call.tensor("source"));
  Shape shape = x.shape();
  shape[axis] = index.numel();
  // Tracing does not check this.
  if (source.shape() != shape && is_constant(shape) && is_constant(source.shape())) {
    b.check(b.tensor(0, DType::boolean), call.op() + " needs a source of shape " +
                                             to_string(shape) + ", not " +
                                             to_string(source.shape()));
    unsupported_if(!b.target().has_our_kernels(), "a source of another shape");
    return {x};
  }
  const Write write = [&](Value into, Value values, const std::string& reduction) {
    return scatter_slices(b, into, axis, {index}, values, reduction);
  };
  if (call.is("aten.index_copy")) return {write(x, source, "none")};
  if (call.is("aten.index_add"))
    return {write(x, source * call.operand("alpha", x.dtype()), "add")};
  return {reduce_into(b, call, x, source, write)};
}

Values scatter(Builder& b, const Call& call) {
  const Value x = at_least_1d(b, call.tensor("self"));
  const Value index = at_least_1d(b, call.tensor("index"));
  if (index.numel() == 0) return {x};
  Value values = call.has("src") ? call.tensor("src") : call.operand("value", x.dtype());
  for (int d = 0; d < values.rank(); ++d) values = b.slice(values, d, 0, index.size(d));
  const Write write = [&](Value into, Value from, const std::string& reduction) {
    return scatter_elements(b, into, call.axis("dim", x.rank()), index, from, reduction);
  };
  if (call.has("reduce")) return {reduce_into(b, call, x, values, write)};
  return {write(x, values, call.is("aten.scatter_add") ? "add" : "none")};
}

const Lowering kEmbedding({"aten.embedding"}, embedding);
const Lowering kEmbeddingBackward({"aten.embedding_dense_backward"}, embedding_backward);
const Lowering kEmbeddingRenorm({"aten.embedding_renorm"}, embedding_renorm);
const Lowering kIndexSelect({"aten.index_select"}, index_select);
const Lowering kTake({"aten.take"}, take);
const Lowering kPut({"aten.put"}, put);
const Lowering kGather({"aten.gather"}, gather);
const Lowering kIndex({"aten.index", "aten._unsafe_index"}, index);
const Lowering kIndexPut({"aten.index_put", "aten._unsafe_index_put", "aten._index_put_impl"},
                         index_put);
const Lowering kIndexFill({"aten.index_fill"}, index_fill);
const Lowering kIndexWrite({"aten.index_copy", "aten.index_add", "aten.index_reduce"}, index_write);
const Lowering kScatter({"aten.scatter", "aten.scatter_add", "aten.scatter_reduce"}, scatter);

}  // namespace
}  // namespace ortbridge
