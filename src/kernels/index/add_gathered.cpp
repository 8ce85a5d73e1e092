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

#ifndef ORTBRIDGE_ADD_GATHERED_TYPES
#define ORTBRIDGE_ADD_GATHERED_TYPES
namespace ortbridge::kernels {
namespace {

struct Messages {
  const float* rows;
  int64_t stride, width, heads;
  const int64_t *sources, *targets;
  const float* weights;
  float* y;
};

}  // namespace
}  // namespace ortbridge::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {

using namespace sweep;

// Adds some columns of the chosen rows: `kVectors` vectors, the first of which is `at`. The sums
// stay in registers while the target is the same, as it is throughout a bag.
template <int kVectors, class At>
HWY_INLINE void add_columns(const Messages& m, At at, int64_t head,
                            std::span<const int64_t> chosen) {
  constexpr size_t kAhead = 12;
  constexpr int64_t kLine = 16;
  for (size_t k = 0; k < chosen.size();) {
    const int64_t target = m.targets[chosen[k]];
    float* to = m.y + target * m.width;
    Vector sums[kVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[v] = at.load(to + v * kLanes);
    hwy::Prefetch(m.y + m.targets[chosen[std::min(k + kAhead, chosen.size() - 1)]] * m.width +
                  at.index);
    for (; k < chosen.size() && m.targets[chosen[k]] == target; ++k) {
      const int64_t i = chosen[k], later = chosen[std::min(k + kAhead, chosen.size() - 1)];
      const float *from = m.rows + m.sources[i] * m.stride,
                  *next = m.rows + m.sources[later] * m.stride;
      const Vector weight = splat(m.weights != nullptr ? m.weights[i * m.heads + head] : 1.0f);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes % kLine == 0) hwy::Prefetch(next + at.index + v * kLanes);
        sums[v] = hn::MulAdd(at.load(from + v * kLanes), weight, sums[v]);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) at.store(sums[v], to + v * kLanes);
  }
}

// `chosen` lists places in the indices.
void add_chosen_rows(const Messages m, std::span<const int64_t> chosen) {
  const int64_t part = m.width / m.heads;
  for (int64_t head = 0; head < m.heads; ++head) {
    int64_t c = head * part;
    const int64_t end = c + part;
    for (; c + 8 * kLanes <= end; c += 8 * kLanes) add_columns<8>(m, Whole{c}, head, chosen);
    for (; c + 4 * kLanes <= end; c += 4 * kLanes) add_columns<4>(m, Whole{c}, head, chosen);
    for (; c + 2 * kLanes <= end; c += 2 * kLanes) add_columns<2>(m, Whole{c}, head, chosen);
    each(c, end, ORTBRIDGE_LANES(at) { add_columns<1>(m, at, head, chosen); });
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

    const Messages messages{rows.as<float>(), rows.strides[0], width,   heads,
                            sources,          targets,         weights, y.as<float>()};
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
        ORTBRIDGE_DISPATCH(add_chosen_rows)(messages, std::span(chosen).first(taken));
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
