#include "kernels/indexing/addressing.h"

#include "kernels/walk.h"

namespace ortbridge::kernels {
namespace {

// The shape that the inputs from `first` on broadcast to.
Dims common_shape(const Context& context, int first) {
  int rank = 0;
  for (int i = first; i < context.input_count(); ++i)
    rank = std::max(rank, context.input(i).rank());
  Dims shape;
  while (shape.size() < rank) shape.push_back(1);
  for (int i = first; i < context.input_count(); ++i) {
    const Dims& sizes = context.input(i).shape;
    for (int d = -sizes.size(); d < 0; ++d) {
      if (sizes[d] != 1) shape[d] = sizes[d];
    }
  }
  return shape;
}

// `shape` with 1 where none of the inputs from `first` on changes, as when an index was expanded.
Dims varying_part(const Context& context, int first, const Dims& shape) {
  Dims varying = shape;
  for (int d = 0; d < shape.size(); ++d) varying[d] = std::min<int64_t>(shape[d], 1);
  for (int i = first; i < context.input_count(); ++i) {
    const Dims strides = context.input(i).broadcast_to(shape).strides;
    for (int d = 0; d < shape.size(); ++d) {
      if (strides[d] != 0) varying[d] = shape[d];
    }
  }
  return varying;
}

}  // namespace

Addressing::Addressing(Indexing indexing, const Attributes& attributes)
    : indexing_(indexing),
      axis_(attributes.integer("axis").value_or(0)),
      wrap_(attributes.integer("wrap").value_or(0)) {}

Selection Addressing::select(Context& context, const Tensor& tensor, int first,
                             std::optional<int64_t> skipped) const {
  const int count = context.input_count() - first;
  require(count == 1 || (count > 1 && indexing_ == Indexing::slices), "it cannot take ", count,
          " index tensors");
  require(axis_ >= 0 && axis_ <= tensor.rank() - count, count, " indices from axis ", axis_,
          " on do not fit shape ", tensor.shape);
  const int axis = static_cast<int>(axis_);
  const Dims shape = common_shape(context, first);
  const Dims varying = varying_part(context, first, shape);
  const int64_t total = varying.product();
  auto* offsets = context.scratch<int64_t>(total);

  for (int k = 0; k < count; ++k) {
    const Tensor index = context.input(first + k).broadcast_to(shape);
    const bool narrow = index.dtype == DType::int32;
    require(narrow || index.dtype == DType::int64, "an index must be int32 or int64, not ",
            index.dtype);
    const int64_t size = tensor.shape[axis + k], stride = tensor.strides[axis + k];
    const Walk walk(varying, {index.strides});
    const int64_t step = walk.steps()[0], lowest = wrap_ ? -size : 0;
    context.parallel_ranges(total, 1, [&](int64_t begin, int64_t end, int) {
      walk.runs(begin, end, [&](Walk::Offsets at, int64_t position, int64_t length) {
        for (int64_t i = 0; i < length; ++i) {
          const int64_t value = narrow ? index.as<int32_t>()[at[0] + i * step]
                                       : index.as<int64_t>()[at[0] + i * step];
          int64_t& offset = offsets[position + i];
          if (k == 0) offset = 0;
          if (value == skipped || offset == Selection::kSkipped) {
            offset = Selection::kSkipped;
            continue;
          }
          require(value >= lowest && value < size, "index ", value,
                  " is out of bounds for dimension ", axis + k, " with size ", size);
          offset += (value < 0 ? value + size : value) * stride;
        }
      });
    });
  }

  const Tensor table = Tensor{offsets, DType::int64, varying, dense_strides(varying)};
  const Dims table_strides = table.broadcast_to(shape).strides;
  if (indexing_ == Indexing::elements) {
    bool fits = shape.size() == tensor.rank();
    for (int d = 0; fits && d < shape.size(); ++d) fits = d == axis || shape[d] <= tensor.shape[d];
    require(fits || total == 0, "an index of shape ", shape, " does not fit shape ", tensor.shape);
    Dims strides = fits ? tensor.strides : table_strides;
    if (fits) strides[axis] = 0;
    return {shape, strides, offsets, table_strides};
  }
  Selection selection{.offsets = offsets};
  const auto add = [&](int64_t size, int64_t stride, int64_t offset_stride) {
    selection.shape.push_back(size);
    selection.strides.push_back(stride);
    selection.offset_strides.push_back(offset_stride);
  };
  for (int d = 0; d < axis; ++d) add(tensor.shape[d], tensor.strides[d], 0);
  for (int d = 0; d < shape.size(); ++d) add(shape[d], 0, table_strides[d]);
  for (int d = axis + count; d < tensor.rank(); ++d) add(tensor.shape[d], tensor.strides[d], 0);
  return selection;
}

}  // namespace ortbridge::kernels
