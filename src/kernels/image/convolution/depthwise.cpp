// Convolution whose groups have one channel each, or a few. A vector holds adjacent output
// channels. With a few, each of a group's input channels counts as one more tap.
#include <bit>
#include <utility>

#include "kernels/core/simd.h"
#include "kernels/image/convolution/depthwise_rows.h"
#include "kernels/image/convolution/expanded_rows.h"
#include "kernels/image/convolution/patches.h"
#include "kernels/image/convolution/worker_buffers.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/image/convolution/depthwise.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/convolution/epilogue-inl.h"

#ifndef ORTBRIDGE_DEPTHWISE_ROWS
#define ORTBRIDGE_DEPTHWISE_ROWS
namespace ortbridge::kernels {
namespace {

using namespace depthwise;

// Calls `visit` for each row that `points` of the phase touch.
void for_each_row(const Convolution& c, const Phase& phase, Range points,
                  const std::function<void(Row&)>& visit, ExpandedRows* expanded = nullptr,
                  int worker = 0) {
  const int64_t step = phase.input_step[2];
  std::vector<Range> inside;
  for (const Tap& tap : phase.taps) {
    const int64_t first = ceil_div(std::max<int64_t>(-tap.offset[2], 0), step);
    const int64_t end = ceil_div(std::max<int64_t>(c.input.size[2] - tap.offset[2], 0), step);
    inside.push_back({first, end - first});
  }
  Row row{.input_step = step * c.input.channels, .output_step = phase.step[2] * c.output.channels};
  for (int64_t index = points.first; index < points.end(); index += row.points.count) {
    Cursor point(phase.count, index);
    row.points = {point.at[2], std::min(phase.count[2] - point.at[2], points.end() - index)};
    row.index = index;
    point.at[2] = 0;
    row.output = c.output.offset(point.sample, phase.output_at(point.at));
    row.taps.clear();
    for (size_t t = 0; t < phase.taps.size(); ++t) {
      const Axes at = phase.input_at(point.at, phase.taps[t].offset);
      if (!c.input.contains(0, at[0]) || !c.input.contains(1, at[1])) continue;
      const int64_t input =
          expanded ? expanded->offset(point.sample, at, worker) : c.input.offset(point.sample, at);
      for (int64_t member = 0; member < c.filter.depth; ++member) {
        row.taps.push_back({input, (phase.taps[t].index * c.filter.depth + member) * kPanelWidth,
                            inside[t], member});
      }
    }
    visit(row);
  }
}

}  // namespace
}  // namespace ortbridge::kernels
#endif

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;

constexpr int kPoints = 7;

// Loads the inputs that the output channels from `channel` on read at a tap.
template <bool Single>
class Inputs {
 public:
  Inputs(const Convolution& c, int64_t channel)
      : first_(Single ? channel : channel / c.depthwise * c.filter.depth),
        data_(c.input.data + first_),
        channels_(c.input.channels) {
    if (Single) return;
    const auto group =
        hn::ShiftRightSame(hn::Iota(Indices(), 0), std::countr_zero<uint64_t>(c.depthwise));
    groups_ = hn::Mul(group, hn::Set(Indices(), c.filter.depth));
  }

  HWY_INLINE auto at(const RowTap& tap) const {
    const int64_t skip = Single ? 0 : tap.member & -kLanes;
    const auto order =
        hn::IndicesFromVec(Tag(), hn::Add(groups_, hn::Set(Indices(), tap.member - skip)));
    return [order, data = data_ + skip, start = tap.input,
            left = Single ? kLanes : channels_ - first_ - skip](int64_t offset) HWY_ATTR {
      const Vector loaded = load(data + (start + offset), left);
      return Single ? loaded : hn::TableLookupLanes(loaded, order);
    };
  }

 private:
  using Indices = hn::RebindToSigned<Tag>;
  int64_t first_;
  const float* data_;
  int64_t channels_;
  hn::Vec<Indices> groups_ = hn::Zero(Indices());
};

// kPoints points from `first`, of which those past the row's end are not written.
// `Single` says that the vector is full and that each group has one channel.
template <bool Single>
HWY_INLINE void convolve_points(const Convolution& c, const Row& row, int64_t first,
                                int64_t channel) {
  const int64_t left = Single ? kLanes : c.output.channels - channel;
  const int64_t step = row.input_step;
  const ConvEpilogue epilogue = c.epilogue;
  const float* weights = c.filter.data +
                         c.filter.block_size(channel / kPanelWidth * kPanelWidth, c.filter.depth) +
                         channel % kPanelWidth;
  const Inputs<Single> inputs(c, channel);
  Vector sums[kPoints];
#pragma GCC unroll 7
  for (Vector& sum : sums) sum = epilogue.bias ? load(epilogue.bias + channel, left) : splat(0);
  for (const RowTap& tap : row.taps) {
    const Vector weight = load(weights + tap.weight);
    const auto input = inputs.at(tap);
    const int64_t begin = tap.inside.first - first;
    const int64_t end = tap.inside.end() - first;
    if (begin <= 0 && end >= kPoints) {
#pragma GCC unroll 7
      for (int p = 0; p < kPoints; ++p)
        sums[p] = hn::MulAdd(input((first + p) * step), weight, sums[p]);
      continue;
    }
#pragma GCC unroll 7
    for (int p = 0; p < kPoints; ++p) {
      if (p >= begin && p < end) sums[p] = hn::MulAdd(input((first + p) * step), weight, sums[p]);
    }
  }
  const int64_t count = row.points.end() - first;
  const int64_t output_step = row.output_step;
  float* output = c.output.data;
  int64_t at = row.output + first * output_step + channel;
#pragma GCC unroll 7
  for (int p = 0; p < kPoints; ++p, at += output_step) {
    if (p >= count) break;
    store(finish(epilogue, sums[p], at, left), output + at, left);
  }
}

template <bool Single>
HWY_INLINE void sum_points(const Convolution& c, const Row& row, Range points, int64_t channel,
                           float* sums) {
  const int64_t channels = c.output.channels;
  const int64_t left = Single ? kLanes : channels - channel;
  const int64_t step = row.input_step;
  const float* dy = c.output.data + row.output + channel;
  const Inputs<Single> inputs(c, channel);
  for (const RowTap& tap : row.taps) {
    const auto input = inputs.at(tap);
    const int64_t end = std::min(points.end(), tap.inside.end());
    const auto add = [&](int64_t p, Vector sum) HWY_ATTR {
      return hn::MulAdd(input(p * step), load(dy + p * channels, left), sum);
    };
    Vector even = splat(0);
    Vector odd = splat(0);
    int64_t p = std::max(points.first, tap.inside.first);
    for (; p + 1 < end; p += 2) even = add(p, even), odd = add(p + 1, odd);
    if (p < end) even = add(p, even);
    float* to = sums + tap.weight * ceil_div(channels, kPanelWidth) + channel;
    store(hn::Add(load(to), hn::Add(even, odd)), to);
  }
}

HWY_INLINE int64_t single_channels(const Convolution& c) {
  return c.depthwise == 1 ? c.output.channels / kLanes * kLanes : 0;
}

}  // namespace

void convolve_row(const Convolution& c, const Row& row, int64_t first_channel) {
  for (int64_t first = row.points.first; first < row.points.end(); first += kPoints) {
    int64_t channel = first_channel;
    for (; channel < single_channels(c); channel += kLanes)
      convolve_points<true>(c, row, first, channel);
    for (; channel < c.output.channels; channel += kLanes)
      convolve_points<false>(c, row, first, channel);
  }
}

// Adds to `sums`, which is [tap, member, channels rounded up to 16].
void sum_row(const Convolution& c, const Row& row, Range points, int64_t channel, float* sums) {
  if (points.count == 0) return;
  for (; channel < single_channels(c); channel += kLanes)
    sum_points<true>(c, row, points, channel, sums);
  for (; channel < c.output.channels; channel += kLanes)
    sum_points<false>(c, row, points, channel, sums);
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

void project(const Projection& projection, const Phase& phase, Range points, const Matrix& pixels) {
  const auto& [target, weights, epilogue] = projection;
  const Limits limits{epilogue.low, epilogue.high};
  const int64_t first = points.first * target.channels;
  const int64_t length = points.count * target.channels;
  multiply({.rows = points.count,
            .columns = target.channels,
            .depth = pixels.row_stride,
            .a = pixels,
            .b = packed_panels(weights, pixels.row_stride),
            .c = target.data + first,
            .c_stride = target.channels,
            .addend = epilogue.bias,
            .limits = epilogue.is_bias_and_clamp() ? &limits : nullptr,
            .upcoming =
                epilogue.residual ? Upcoming{epilogue.residual + first, 1, length} : Upcoming()});
  if (epilogue.is_bias_and_clamp()) return;
  finish_points(epilogue, target, phase, points, {0, target.channels},
                {target.data + first, target.channels});
}

}  // namespace

void convolve_depthwise(Context& context, const Convolution& problem) {
  Convolution c = problem;
  c.filter = problem.filter.pack(context);
  const auto expanded = c.expansion ? std::make_unique<ExpandedRows>(context, c) : nullptr;
  if (expanded) c.input.data = expanded->data();
  // A program or a projection takes about this many floats at a time, while they are in the cache.
  constexpr int64_t kStagedFloats = 8192;
  // Whole blocks of 7 or 8 points.
  const int64_t most = round_up(ceil_div(kStagedFloats, c.output.channels), int64_t{7} * 8);
  const Epilogue* program = std::exchange(c.epilogue.program, nullptr);
  const bool is_staged = program || c.projection;
  const WorkerBuffers staged(context, is_staged ? most * c.output.channels : 0);
  if (is_staged) c.output.data = staged[0];
  for (const Phase& phase : c.phases()) {
    const SlidingWindows windows(c, phase);
    const int64_t length = phase.count[2];
    // Whole rows where those are many, so that few blocks of points are cut short.
    const int64_t points = c.output.batch * volume(phase.count);
    const int64_t unit = expanded || points >= length * wanted_tasks(context) ? length : 1;
    const int64_t cost = unit * c.output.channels * (1 + phase.taps.size() * c.filter.depth / 4);
    const auto convolve = [&](const Range& some, int worker) {
      const auto visit = [&](Row& row) {
        if (is_staged) {
          row.output_step = c.output.channels;
          row.output = staged[worker] - staged[0] +
                       (row.index - some.first - row.points.first) * row.output_step;
        }
        windows.convolve(row);
        ORTBRIDGE_DISPATCH(convolve_row)(c, row, windows.channels());
      };
      for_each_row(c, phase, some, visit, expanded.get(), worker);
      const Matrix sums{staged[worker], c.output.channels};
      if (c.projection) project(*c.projection, phase, some, sums);
      if (program)
        finish_points(problem.epilogue, c.output, phase, some, {0, c.output.channels}, sums);
    };
    context.parallel_ranges(points / unit, cost, [&](int64_t begin, int64_t end, int worker) {
      const Range mine{begin * unit, (end - begin) * unit};
      const int64_t step = !is_staged ? mine.count : length < most ? most / length * length : most;
      for (int64_t i = 0; i * step < mine.count; ++i) convolve(mine.piece(i, step), worker);
    });
  }
}

void weight_gradient_depthwise(Context& context, const Convolution& c,
                               const FilterGradient& gradient) {
  constexpr int64_t kLeastPoints = 32;
  const Phase phase = c.phases()[0];
  const SlidingWindows windows(c, phase);
  const int64_t taps = c.filter.taps * c.filter.depth;
  const int64_t width = round_up(c.output.channels, kPanelWidth);
  const Range pixels{0, c.output.pixels()};
  const int64_t step = std::max(kLeastPoints, ceil_div(pixels.count, wanted_tasks(context)));
  const int64_t parts = ceil_div(pixels.count, step);
  auto* sums = context.scratch<float>(Dims{parts, taps, width}.product());
  context.parallel_for(parts, [&](int64_t part, int) {
    float* mine = sums + part * taps * width;
    std::fill_n(mine, taps * width, 0.0F);
    for_each_row(c, phase, pixels.piece(part, step), [&](const Row& row) {
      const Range done{row.points.first, windows.sum(row, mine)};
      const auto sum_rest = ORTBRIDGE_DISPATCH(sum_row);
      sum_rest(c, row, done, windows.channels(), mine);
      sum_rest(c, row, {done.end(), row.points.end() - done.end()}, 0, mine);
    });
  });
  add_parts(sums, taps * width, parts, taps * width);
  gradient.write({sums, c.filter.depth * width, width}, {0, c.output.channels},
                 {0, c.filter.depth});
}

}  // namespace ortbridge::kernels
#endif
