#include "kernels/index/addressing.h"

#include <atomic>

#include "kernels/core/simd.h"
#include "kernels/core/walk.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/index/addressing.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Negative if an index is below 0 or above `last`.
int64_t signs_of_distances(const int64_t* indices, int64_t count, int64_t last) {
  const hn::CappedTag<int64_t, 8> d;
  constexpr int64_t kLanes = hn::MaxLanes(d);
  auto signs = hn::Zero(d);
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const auto some = hn::LoadU(d, indices + i);
    signs = hn::Or3(signs, some, hn::Sub(hn::Set(d, last), some));
  }
  int64_t all = hn::ReduceMin(d, signs);
  for (; i < count; ++i) all |= indices[i] < 0 || indices[i] > last ? -1 : 0;
  return all;
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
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

struct Axis {
  int number;
  int64_t size, stride, lowest;
  std::optional<int64_t> skipped;
  bool is_first;
};

// `axis` is a copy, so that writing offsets cannot change it.
template <class Index>
void add_offsets(const Axis axis, const Index* indices, int64_t step, int64_t count,
                 int64_t* offsets) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t index = indices[i * step], earlier = axis.is_first ? 0 : offsets[i];
    if (index == axis.skipped) [[unlikely]] {
      offsets[i] = Selection::kSkipped;
      continue;
    }
    if (index < axis.lowest || index >= axis.size) {
      fail("index ", int64_t{index}, " is out of bounds for dimension ", int{axis.number},
           " with size ", int64_t{axis.size});
    }
    offsets[i] = earlier + (index < 0 ? index + axis.size : index) * axis.stride;
  }
}

bool all_below(const int64_t* run, int64_t length, int64_t size) {
  return ORTBRIDGE_DISPATCH(signs_of_distances)(run, length, size - 1) >= 0;
}

}  // namespace

bool Selection::is_safe(const int64_t* run, int64_t length) const {
  return unchecked_size == 0 || all_below(run, length, unchecked_size);
}

bool is_in_range(Context& context, const Tensor& index, int64_t size) {
  std::atomic<bool> inside = true;
  context.parallel_ranges(index.numel(), 1, [&](int64_t begin, int64_t end, int) {
    if (!all_below(index.as<int64_t>() + begin, end - begin, size)) inside = false;
  });
  return inside;
}

Addressing::Addressing(Indexing indexing, const AttributeReader& attributes, bool in_place)
    : indexing_(indexing),
      axis_(attributes.integer("axis").value_or(0)),
      wrap_(attributes.integer("wrap").value_or(0)),
      in_place_(in_place) {}

void Addressing::with_selection(Context& context, const Tensor& tensor, int first,
                                std::optional<int64_t> skipped,
                                const std::function<bool(const Selection&)>& use) const {
  if (!use(select(context, tensor, first, skipped, false)))
    use(select(context, tensor, first, skipped, true));
}

Selection Addressing::select(Context& context, const Tensor& tensor, int first,
                             std::optional<int64_t> skipped, bool checks_all) const {
  const int count = context.input_count() - first;
  require(count == 1 || (count > 1 && indexing_ == Indexing::slices), "it cannot take ", count,
          " index tensors");
  require(count == 1 || !skipped, "only a lone index tensor may have an index to skip");
  require(axis_ >= 0 && axis_ <= tensor.rank() - count, count, " indices from axis ", axis_,
          " on do not fit shape ", tensor.shape);
  const int axis = static_cast<int>(axis_);
  const Dims shape = common_shape(context, first);
  const Dims varying = varying_part(context, first, shape);
  const int64_t total = varying.product();
  // A lone index that needs no change serves as the table of offsets.
  const Tensor& lone = context.input(first);
  constexpr int64_t kLongRun = 64;
  const bool defers = !checks_all && indexing_ == Indexing::elements && varying == shape &&
                      !shape.empty() && shape[-1] >= kLongRun && tensor.shape[axis] > 0;
  const bool is_table = count == 1 && !skipped && !in_place_ && lone.dtype == DType::int64 &&
                        lone.shape == varying && lone.is_dense() &&
                        (defers || is_in_range(context, lone, tensor.shape[axis]));
  const int64_t unit = is_table ? tensor.strides[axis] : 1;
  auto* offsets = is_table ? lone.as<int64_t>() : context.scratch<int64_t>(total);

  for (int k = 0; k < count && !is_table; ++k) {
    const Tensor index = context.input(first + k).broadcast_to(shape);
    const bool narrow = index.dtype == DType::int32;
    require(narrow || index.dtype == DType::int64, "an index must be int32 or int64, not ",
            index.dtype);
    const Walk walk(varying, {index.strides});
    const int64_t size = tensor.shape[axis + k];
    const Axis along{axis + k, size, tensor.strides[axis + k], wrap_ ? -size : 0, skipped, k == 0};
    context.parallel_ranges(total, 1, [&](int64_t begin, int64_t end, int) {
      walk.runs(begin, end, [&](Walk::Offsets at, int64_t position, int64_t length) {
        const int64_t step = walk.steps()[0];
        narrow ? add_offsets(along, index.as<int32_t>() + at[0], step, length, offsets + position)
               : add_offsets(along, index.as<int64_t>() + at[0], step, length, offsets + position);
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
    return {shape,         strides, offsets,
            table_strides, unit,    is_table && defers ? tensor.shape[axis] : 0};
  }
  Selection selection{.offsets = offsets, .unit = unit};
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
#endif
