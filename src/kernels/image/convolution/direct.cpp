// Convolution as a matrix product of patches and weights, block by block.
#include "kernels/core/caches.h"
#include "kernels/image/convolution/patches.h"
#include "kernels/image/convolution/worker_buffers.h"

namespace ortbridge::kernels {
namespace {

// A block of patches, the weights for 64 columns and their sums share an L2 cache of 1 MB.
constexpr int64_t kBlockDepth = 576;
constexpr int64_t kBlockPoints = 108;
constexpr int64_t kBlockColumns = 512;
constexpr int64_t kFewWeights = 8192;
// Fewer multiplications than this are done before another thread has woken.
constexpr int64_t kLeastTaskWork = int64_t{1} << 19;

int64_t task_count(const Context& context, const Convolution& c) {
  const double work = static_cast<double>(c.output.pixels()) * c.filter.groups *
                      c.filter.block_size(c.filter.columns, c.filter.depth);
  return static_cast<int64_t>(std::clamp<double>(work / kLeastTaskWork, 1, wanted_tasks(context)));
}

// How many input channels make a block of about `depth`.
int64_t channel_step(const Filter& filter, int64_t taps, int64_t depth) {
  if (filter.depth == 0) return 1;
  return std::min(filter.depth,
                  even_step(filter.depth, depth / std::max<int64_t>(taps, 1), kPanelWidth));
}

class DirectConvolution {
 public:
  DirectConvolution(Context& context, const Convolution& c)
      : context_(context), c_(c), filter_(c.filter), phases_(c.phases()) {
    int64_t row_size = 0;
    for (const Phase& phase : phases_) {
      const Patches& patches = patches_.emplace_back(c.input, phase);
      row_size = std::max(row_size,
                          patches.row_size(channel_step(filter_, phase.taps.size(), kBlockDepth)));
    }
    cut_tasks(row_size);
    // Weights that are read only once or twice are packed as they are needed, in the cache.
    if (point_blocks_ * phases_.size() > 2) filter_ = filter_.pack(context);
    patch_floats_ = point_step_ * row_size + kPanelWidth;
  }

  void run() const {
    const int64_t depth = channel_step(filter_, phases_[0].taps.size(), kBlockDepth);
    const WorkerBuffers patches(context_, patch_floats_);
    const WorkerBuffers sums(context_, is_staged() ? point_step_ * column_step_ : 0);
    const WorkerBuffers weights(
        context_, filter_.packed ? 0
                                 : filter_.block_size(kTileColumns,
                                                      phases_.size() == 1 ? depth : filter_.depth));
    const int64_t column_blocks = ceil_div(filter_.columns, column_step_);
    const Axes blocks{static_cast<int64_t>(phases_.size()), filter_.groups, column_blocks};
    context_.parallel_for(point_blocks_ * volume(blocks), [&](int64_t task, int worker) {
      const Cursor at(blocks, task);
      const Patches& source = patches_[at.at[0]];
      const Range all{0, c_.output.batch * volume(source.phase.count)};
      const Range points = all.piece(at.sample, point_step_);
      if (points.count <= 0) return;
      compute(source, points, at.at[1], Range{0, filter_.columns}.piece(at.at[2], column_step_),
              {patches[worker], weights[worker], sums[worker]});
    });
  }

 private:
  struct Buffers {
    float* patches;
    float* weights;
    float* sums;
  };

  // Whether the sums are made apart from the output.
  bool is_staged() const { return phases_.size() > 1 || !c_.output.data; }

  void cut_tasks(int64_t row_size) {
    const int64_t points = c_.output.batch * volume(phases_[0].count);
    const int64_t wanted = ceil_div(task_count(context_, c_), phases_.size() * filter_.groups);
    const int64_t most = per_megabyte_of_level_2(kBlockPoints);
    const int64_t fitting = std::min(most, 2 * most * kBlockDepth / row_size);
    point_step_ = even_step(points, fitting, kTileRows);
    // Columns are cut first: that gathers patches again, but reads no weight again.
    const int64_t cuts = ceil_div(wanted, ceil_div(points, point_step_));
    column_step_ = even_step(
        filter_.columns, std::min(kBlockColumns, ceil_div(filter_.columns, cuts)), kTileColumns);
    const int64_t point_cuts = ceil_div(wanted, ceil_div(filter_.columns, column_step_));
    point_step_ = std::min(
        point_step_, even_step(points, std::max(4 * kTileRows, points / point_cuts), kTileRows));
    point_blocks_ = ceil_div(points, point_step_);
  }

  static void list_segments(const Phase& phase, int64_t channels, int64_t tap_stride,
                            std::vector<Segment>& segments) {
    segments.clear();
    int64_t a_offset = 0;
    for (const Tap& tap : phase.taps) {
      const int64_t b_offset = tap.index * tap_stride;
      if (!segments.empty() &&
          b_offset == segments.back().b_offset + segments.back().depth * kPanelWidth) {
        segments.back().depth += channels;
      } else {
        segments.push_back({a_offset, b_offset, channels});
      }
      a_offset += channels;
    }
  }

  void compute(const Patches& source, Range points, int64_t group, Range columns,
               const Buffers& buffers) const {
    const Phase& phase = source.phase;
    const ConvEpilogue& epilogue = c_.epilogue;
    const int64_t stride = is_staged() ? column_step_ : c_.output.channels;
    const int64_t first_output = group * filter_.columns + columns.first;
    float* sums =
        is_staged() ? buffers.sums : c_.output.data + points.first * stride + first_output;
    const Range depth{0, phase.taps.empty() ? 0 : filter_.depth};
    const int64_t step = channel_step(filter_, phase.taps.size(), kBlockDepth);
    const int64_t steps = std::max<int64_t>(1, ceil_div(depth.count, step));
    // Few weights take all columns in one go, which writes the output in the order of memory.
    const bool are_few = filter_.packed && filter_.block_size(columns.count, step) <= kFewWeights;
    const int64_t width = are_few ? columns.count : kTileColumns;
    const Limits limits{epilogue.low, epilogue.high};
    std::vector<Segment> segments;
    for (int64_t i = 0; i < steps; ++i) {
      const Range channels = depth.piece(i, step);
      const Range read{group * filter_.depth + channels.first, channels.count};
      const Matrix a = c_.input_scale ? source.scaled(points, read, c_.input_scale, buffers.patches)
                                      : source.gather(points, read, buffers.patches);
      for (int64_t j = 0; j < columns.count; j += width) {
        const Range some = columns.piece(j / width, width);
        const FilterBlock weights = filter_.block(group, some, channels, buffers.weights);
        if (j == 0) list_segments(phase, channels.count, weights.tap_stride, segments);
        const float* bias = epilogue.bias ? epilogue.bias + first_output + j : nullptr;
        const bool last = i + 1 == steps;
        TileMatmul product{.rows = points.count,
                           .columns = some.count,
                           .a = a,
                           .b = weights.panels(),
                           .c = sums + j,
                           .c_stride = stride,
                           .addend = i == 0 ? bias : sums + j,
                           .addend_stride = i == 0 ? 0 : stride,
                           .limits = last && epilogue.is_bias_and_clamp() ? &limits : nullptr,
                           .segments = segments,
                           .pairs = c_.pairs};
        const float* operand = epilogue.residual ? epilogue.residual : epilogue.gate;
        if (last && operand && !is_staged()) {
          product.upcoming = {operand + (sums + j - c_.output.data), points.count, some.count,
                              stride};
        } else if (j + width < columns.count) {
          product.upcoming = filter_.memory(group, columns.piece(j / width + 1, width), channels);
        } else if (!last) {
          product.upcoming =
              filter_.memory(group, columns.piece(0, width), depth.piece(i + 1, step));
        } else {
          const int64_t left = c_.output.batch * volume(phase.count) - points.end();
          product.upcoming = source.memory({points.end(), std::min(points.count, left)},
                                           {group * filter_.depth, std::min(step, depth.count)});
        }
        Epilogue::Companions room;
        if (last && epilogue.program && phases_.size() == 1)
          product.companions = epilogue.program->companions(points.first, first_output + j, room);
        multiply(product);
        if (last && (is_staged() || !epilogue.is_bias_and_clamp())) {
          finish_points(epilogue, c_.output, phase, points, {first_output + j, some.count},
                        {sums + j, stride});
        }
      }
    }
  }

  Context& context_;
  const Convolution& c_;
  Filter filter_;
  std::vector<Phase> phases_;
  std::vector<Patches> patches_;
  int64_t point_step_ = 0;
  int64_t point_blocks_ = 0;
  int64_t column_step_ = 0;
  int64_t patch_floats_ = 0;
};

}  // namespace

void convolve_directly(Context& context, const Convolution& problem) {
  DirectConvolution(context, problem).run();
}

// A task sums one block of weights. If the blocks are few, the pixels are cut into parts too.
void weight_gradient_directly(Context& context, const Convolution& c,
                              const FilterGradient& gradient) {
  constexpr int64_t kRows = 320;
  constexpr int64_t kColumns = 128;
  constexpr int64_t kPoints = 128;
  const Filter& f = c.filter;
  const Phase phase = c.phases()[0];
  const Patches patches(c.input, phase);
  const int64_t depth_step = channel_step(f, f.taps, kRows);
  const int64_t column_step = even_step(f.columns, kColumns, f.columns > 64 ? 64 : kPanelWidth);
  const Axes blocks{f.groups, ceil_div(f.columns, column_step), ceil_div(f.depth, depth_step)};
  const Range pixels{0, c.output.pixels()};
  const int64_t part_step =
      std::max(kPoints, ceil_div(pixels.count, ceil_div(task_count(context, c), volume(blocks))));
  const int64_t parts = ceil_div(pixels.count, part_step);
  const int64_t block_floats = f.taps * depth_step * column_step;

  const WorkerBuffers rows(context, kPoints * patches.row_size(depth_step));
  const WorkerBuffers panels(context, kPoints * column_step);
  auto* all_sums = context.scratch<float>(
      Dims{block_floats, parts == 1 ? context.workers() : parts * volume(blocks)}.product());
  // One tap reads too little to repay a copy, unless the pixels would share a few cache sets.
  const auto reads_in_place = [&](const Image& image) {
    return f.taps == 1 && image.channels % 128 != 0;
  };
  const auto columns_of = [&](const Axes& at) {
    return Range{at[0] * f.columns, f.columns}.piece(at[1], column_step);
  };
  const auto channels_of = [&](const Axes& at) {
    return Range{at[0] * f.depth, f.depth}.piece(at[2], depth_step);
  };
  const auto write = [&](const Axes& at, float* sums) {
    const Range channels = Range{0, f.depth}.piece(at[2], depth_step);
    gradient.write({sums, channels.count * column_step, column_step}, columns_of(at), channels);
  };

  context.parallel_for(parts * volume(blocks), [&](int64_t task, int worker) {
    const Cursor block(blocks, task);
    const Range columns = columns_of(block.at);
    const Range channels = channels_of(block.at);
    const Range part = pixels.piece(block.sample, part_step);
    const int64_t step = even_step(part.count, kPoints, 4);
    float* sums = all_sums + (parts == 1 ? worker : task) * block_floats;
    for (int64_t i = 0; i * step < part.count; ++i) {
      const Range points = part.piece(i, step);
      const Matrix dy = Matrix{c.output.data, c.output.channels}.from(points.first, columns.first);
      const Range next = part.piece(i + 1, step);
      const Upcoming next_dy{dy.from(points.count, 0).data, std::max<int64_t>(next.count, 0),
                             columns.count, c.output.channels};
      const Matrix x = reads_in_place(c.input) ? patches.gather(points, channels, rows[worker])
                                               : patches.copy(points, channels, rows[worker]);
      const bool fits = reads_in_place(c.output) && columns.count % kPanelWidth == 0;
      multiply(
          {.rows = f.taps * channels.count,
           .columns = round_up(columns.count, kPanelWidth),
           .depth = points.count,
           .a = x.transposed(),
           .b = fits ? Panels{dy.data, dy.row_stride}
                     : pack_panels(dy, points.count, columns.count, panels[worker]),
           .c = sums,
           .c_stride = column_step,
           .addend = i == 0 ? nullptr : sums,
           .addend_stride = column_step,
           .upcoming = columns.count > channels.count ? next_dy : patches.memory(next, channels),
           .pairs = c.pairs});
    }
    if (parts == 1) write(block.at, sums);
  });
  if (parts == 1) return;
  context.parallel_for(volume(blocks), [&](int64_t task, int) {
    float* sums = all_sums + task * block_floats;
    add_parts(sums, block_floats, parts, volume(blocks) * block_floats);
    write(Cursor(blocks, task).at, sums);
  });
}

}  // namespace ortbridge::kernels
