#include "ops/shape/slicing.h"

namespace ortbridge {
namespace {

Size clamped(const Size& index, const Size& size) {
  constexpr int64_t kBeyondAnySize = int64_t{1} << 60;
  if (index.is_constant() && index.value() > kBeyondAnySize) return size;
  if (index.is_constant() && index.value() < -kBeyondAnySize) return 0;
  return min(max(wrapped_index(index, size), 0), size);
}

}  // namespace

Size wrapped_index(const Size& index, const Size& size) {
  if (index.at_least(0)) return index;
  return (-index).at_least(1) ? index + size : index + size * less(index, 0);
}

Range slice_range(const Call& call, const Size& size) {
  const Size start = call.has("start") ? clamped(call.size("start"), size) : 0;
  const Size end = call.has("end") ? clamped(call.size("end"), size) : size;
  const int64_t step = std::min(call.integer("step"), int64_t{1} << 40);
  return {start, ceil_div(max(end - start, 0), step), step};
}

Value diagonal(Builder& b, Value x, const Call& call, const Shape& shape) {
  const Window window = diagonal_window(x, call, shape);
  return b.strided(x, window.offset, shape, window.strides);
}

Window diagonal_window(Value x, const Call& call, const Shape& shape) {
  const int rows = call.axis("dim1", x.rank());
  const int columns = call.axis("dim2", x.rank());
  const int64_t offset = call.integer("offset");
  const Shape all = dense_strides(x.shape());
  Shape strides;
  for (int d = 0; d < x.rank(); ++d) {
    if (d != rows && d != columns) strides.push_back(all[d]);
  }
  strides.push_back(all[rows] + all[columns]);
  return {x, offset >= 0 ? all[columns] * offset : all[rows] * -offset, shape, strides};
}

Storage storage_of(Builder& b, const Call& call, std::string_view name) {
  const aten::Variable& traced = call.traced(name);
  const Value x = call.tensor(name);
  const std::optional<Integers> order = dense_order(x.shape(), traced.strides);
  unsupported_if(!order, "a tensor with gaps in its memory");
  const Size offset = call.has("storage_offset") ? call.size("storage_offset") - traced.offset : 0;
  const Shape sizes = call.sizes("size");
  const Shape strides = call.sizes("stride");
  Size last = offset;
  for (size_t d = 0; d < sizes.size(); ++d) last = last + (sizes[d] - 1) * strides[d];
  // What cannot be told here is checked when the graph runs.
  unsupported_if((-offset).at_least(1) || last.at_least(x.numel()), "memory outside the tensor");
  return {b.transpose(x, *order), *order, offset};
}

}  // namespace ortbridge
