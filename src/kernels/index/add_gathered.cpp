// AddGathered (x, rows, sources, targets, weights?) -> y, for float32 matrices.
//
// y is x after y[targets[i]] += weights[i] * rows[sources[i]] for each i in order, as a graph
// network passes messages and a bag sums embeddings. The gathered rows are never stored. Weights
// that are a matrix cut each row into equal parts, such as heads, and have a column for each. With
// `wrap_sources` or `wrap_targets`, a negative index counts from the end.
#include "kernels/core/rows.h"
#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/index/add_gathered.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

using namespace sweep;

// `chosen` lists `count` places in the indices.
void add_chosen_rows(const Tensor& rows, const int64_t* sources, const int64_t* targets,
                     const float* weights, int64_t heads, const int64_t* chosen, int64_t count,
                     float* y) {
  constexpr int64_t kAhead = 8, kLine = 16, kMostFetched = 8 * kLine;
  const int64_t width = rows.shape[1], stride = rows.strides[0];
  const int64_t part = width / heads;
  for (int64_t k = 0; k < count; ++k) {
    const int64_t i = chosen[k], later = chosen[std::min(k + kAhead, count - 1)];
    for (int64_t column = 0; column < std::min(width, kMostFetched); column += kLine) {
      hwy::Prefetch(rows.as<float>() + sources[later] * stride + column);
      hwy::Prefetch(y + targets[later] * width + column);
    }
    const float* from = rows.as<float>() + sources[i] * stride;
    float* to = y + targets[i] * width;
    for (int64_t head = 0; head < heads; ++head) {
      const Vector weight = splat(weights != nullptr ? weights[i * heads + head] : 1.0f);
      each(
          head * part, (head + 1) * part,
          ORTBRIDGE_LANES(at) { at.store(hn::MulAdd(at.load(from), weight, at.load(to)), to); });
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
#include "kernels/core/strided_copy.h"
#include "kernels/index/addressing.h"

namespace ortbridge::kernels {
namespace {

// Input `i`, as int64 in [0, size).
const int64_t* checked_indices(Context& context, int i, int64_t size, bool wraps) {
  const Tensor index = context.dense(context.input(i, DType::int64, 1));
  const std::span given(index.as<int64_t>(), index.numel());
  const auto is_inside = [&](int64_t place) { return place >= 0 && place < size; };
  if (is_in_range(context, index, size)) return given.data();
  auto* places = context.scratch<int64_t>(index.numel());
  std::ranges::transform(given, places, [&](int64_t place) {
    const int64_t wrapped = wraps && place < 0 ? place + size : place;
    require(is_inside(wrapped), "index ", place, " is out of bounds for dimension 0 with size ",
            size);
    return wrapped;
  });
  return places;
}

class AddGathered : public Kernel {
 public:
  explicit AddGathered(const AttributeReader& attributes)
      : wrap_sources_(attributes.integer("wrap_sources").value_or(0) != 0),
        wrap_targets_(attributes.integer("wrap_targets").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Tensor& x = context.input(0, DType::float32, 2);
    Tensor rows = context.input(1, DType::float32, 2);
    const int64_t count = context.input(2).numel(), height = x.shape[0], width = x.shape[1];
    require(rows.shape[1] == width, "rows of shape ", rows.shape, " do not fit shape ", x.shape);
    require(context.input(3).numel() == count, "there are ", count, " sources, but ",
            context.input(3).numel(), " targets");
    const int64_t* sources = checked_indices(context, 2, rows.shape[0], wrap_sources_);
    const int64_t* targets = checked_indices(context, 3, height, wrap_targets_);
    const bool has_heads = context.has_input(4) && context.input(4).rank() == 2;
    const int64_t heads = has_heads ? context.input(4).shape[1] : 1;
    require(heads > 0 && width % heads == 0, "rows of ", width, " cannot be cut in ", heads);
    const float* weights = optional_floats(context, 4, Dims{count, heads}.product());
    const Tensor y = context.output(0, DType::float32, x.shape);
    copy(context, x, y);
    if (count == 0 || width == 0) return;
    if (rows.strides[1] != 1 && width > 1) rows = context.dense(rows);

    // Each thread has its own rows of y, so sums are in the same order for any number of threads.
    constexpr int64_t kGrain = 16384, kBatch = 1024;
    const int64_t parts = std::clamp<int64_t>(count * width / kGrain, 1, context.workers());
    context.parallel_for(parts, [&](int64_t part, int) {
      const int64_t first = height * part / parts, last = height * (part + 1) / parts;
      std::array<int64_t, kBatch> chosen;
      for (int64_t i = 0; i < count;) {
        int64_t taken = 0;
        for (; i < count && taken < kBatch; ++i) {
          chosen[taken] = i;
          taken += static_cast<uint64_t>(targets[i] - first) < static_cast<uint64_t>(last - first);
        }
        ORTBRIDGE_DISPATCH(add_chosen_rows)
        (rows, sources, targets, weights, heads, chosen.data(), taken, y.as<float>());
      }
    });
  }

 private:
  bool wrap_sources_, wrap_targets_;
};

const Register<AddGathered> kAddGathered("AddGathered");

}  // namespace
}  // namespace ortbridge::kernels
#endif
