// 3x3 convolution by Winograd's algorithm: the order of the work, chosen to suit the caches.
// Weights are transformed at each call. That is cheaper than reading four times as many of them.
#include <atomic>

#include "kernels/core/caches.h"
#include "kernels/image/convolution/tile_range.h"
#include "kernels/image/convolution/winograd_transforms.h"
#include "kernels/image/convolution/worker_buffers.h"

namespace ortbridge::kernels {
namespace {

using namespace winograd;

constexpr int64_t kTaps = 9;

Range all_tiles(const Convolution& c) { return {0, c.output.batch * volume(tile_grid(c.output))}; }

// The share of `memory` that is fetched behind the product at one position.
Upcoming share(Upcoming memory, int64_t position) {
  const int64_t first = memory.runs * position / kPositions;
  memory.data += first * memory.stride;
  memory.runs = memory.runs * (position + 1) / kPositions - first;
  return memory;
}

// sums[position] (+)= a[position] @ b[position].
void multiply_spectra(const Spectrum& a, const Spectrum& b, const Spectrum& sums, int64_t rows,
                      int64_t depth, int64_t columns, bool add, const Upcoming& upcoming) {
  for (int64_t p = 0; p < kPositions; ++p) {
    multiply({.rows = rows,
              .columns = round_up(columns, kPanelWidth),
              .depth = depth,
              .a = a.matrix(p),
              .b = b.panels(p),
              .c = sums.at(p),
              .c_stride = sums.width,
              .addend = add ? sums.at(p) : nullptr,
              .addend_stride = sums.width,
              .scale = scale_at(p),
              .upcoming = share(upcoming, p)});
  }
}

// Many tiles and few weights: a task takes a few tiles from input to output.
bool convolve_with_shared_filter(Context& context, const Convolution& c) {
  constexpr int64_t kTiles = 18;
  constexpr int64_t kChannels = 16;
  const Filter& f = c.filter;
  const Range columns{0, f.columns};
  const int64_t column_step = even_step(f.columns, kTileColumns, kPanelWidth);
  const int64_t column_blocks = ceil_div(f.columns, column_step);
  const Spectrum filter = Spectrum::of(f.depth, column_step);
  auto* filters = context.scratch<float>(column_blocks * filter.size());
  const WorkerBuffers weights(context, f.block_size(column_step, kChannels));
  const int64_t channel_blocks = ceil_div(f.depth, kChannels);
  std::atomic<bool> sound = true;
  context.parallel_for(column_blocks * channel_blocks, [&](int64_t task, int worker) {
    const int64_t j = task / channel_blocks;
    const Range some = columns.piece(j, column_step);
    const Range channels = Range{0, f.depth}.piece(task % channel_blocks, kChannels);
    if (!transform_filter(f.block(0, some, channels, weights[worker]), channels.count, some.count,
                          c.transposed,
                          filter.on(filters + j * filter.size() + channels.first * filter.width))) {
      sound = false;
    }
  });
  if (!sound) return false;

  const Range tiles = all_tiles(c);
  const int64_t tasks = round_up(ceil_div(tiles.count, kTiles), context.workers());
  const int64_t step = round_up(ceil_div(tiles.count, tasks), kTileRows);
  const Spectrum input = Spectrum::of(step, f.depth);
  const Spectrum sum = Spectrum::of(step, column_step);
  const WorkerBuffers inputs(context, input.size());
  const WorkerBuffers sums(context, sum.size());
  context.parallel_for(ceil_div(tiles.count, step), [&](int64_t task, int worker) {
    const Range mine = tiles.piece(task, step);
    transform_input(c, mine, {0, f.depth}, input.on(inputs[worker]));
    for (int64_t j = 0; j < column_blocks; ++j) {
      const Range some = columns.piece(j, column_step);
      const Spectrum b = filter.on(filters + j * filter.size());
      multiply_spectra(input.on(inputs[worker]), b, sum.on(sums[worker]), mine.count, f.depth,
                       some.count, false,
                       Upcoming{b.at(1), kPositions, b.position_stride, b.position_stride});
      if (!restore_output(c, mine, some, sum.on(sums[worker]))) sound = false;
    }
  });
  return sound;
}

// The spectra of some tiles, one for each block of channels.
class SharedTiles {
 public:
  using Transform = void (*)(const Convolution&, Range, Range, const Spectrum&);

  SharedTiles(Context& context, int64_t tiles, int64_t channels, int64_t most)
      : channels_{0, channels},
        step_(even_step(channels, most, kPanelWidth)),
        layout_(Spectrum::of(tiles, step_)),
        data_(context.scratch<float>(blocks() * layout_.size())) {}

  int64_t step() const { return step_; }
  int64_t blocks() const { return ceil_div(channels_.count, step_); }
  Range channels(int64_t block) const { return channels_.piece(block, step_); }
  Spectrum spectrum(int64_t block, int64_t tile = 0) const {
    return layout_.on(data_ + block * layout_.size() + tile * layout_.width);
  }

  void fill(Context& context, const Convolution& c, Range tiles, Transform transform) const {
    constexpr int64_t kTiles = 8;
    context.parallel_for(ceil_div(tiles.count, kTiles), [&](int64_t task, int) {
      for (int64_t block = 0; block < blocks(); ++block)
        transform(c, tiles.piece(task, kTiles), channels(block), spectrum(block, task * kTiles));
    });
  }

 private:
  Range channels_;
  int64_t step_;
  Spectrum layout_;
  float* data_;
};

// Few tiles and many weights: a task transforms its own weights, a block at a time.
bool convolve_with_shared_input(Context& context, const Convolution& c) {
  constexpr int64_t kTiles = 66;
  constexpr int64_t kColumns = 32;
  const Filter& f = c.filter;
  const Range tiles = all_tiles(c);
  const int64_t step = even_step(tiles.count, kTiles, 1);
  const int64_t column_blocks = ceil_div(f.columns, kColumns);
  const int64_t wave_step =
      std::min(tiles.count, step * ceil_div(wanted_tasks(context), column_blocks));
  const SharedTiles inputs(context, wave_step, f.depth, per_megabyte_of_level_2(64));
  const Spectrum filter = Spectrum::of(inputs.step(), kColumns);
  const Spectrum sum = Spectrum::of(step, kColumns);
  const WorkerBuffers weights(context, f.block_size(kColumns, inputs.step()));
  const WorkerBuffers filters(context, filter.size());
  const WorkerBuffers sums(context, sum.size());
  std::atomic<bool> sound = true;
  for (int64_t w = 0; w * wave_step < tiles.count; ++w) {
    const Range wave = tiles.piece(w, wave_step);
    inputs.fill(context, c, wave, transform_input);
    context.parallel_for(ceil_div(wave.count, step) * column_blocks, [&](int64_t task, int worker) {
      const Range mine = wave.piece(task / column_blocks, step);
      const Range some = Range{0, f.columns}.piece(task % column_blocks, kColumns);
      for (int64_t i = 0; i < inputs.blocks(); ++i) {
        const Range channels = inputs.channels(i);
        if (!transform_filter(f.block(0, some, channels, weights[worker]), channels.count,
                              some.count, c.transposed, filter.on(filters[worker]))) {
          sound = false;
        }
        // After the last block, this worker is likely to take the task that is one round on.
        const bool last = i + 1 == inputs.blocks();
        const Range next =
            last ? Range{0, f.columns}.piece((task + context.workers()) % column_blocks, kColumns)
                 : some;
        const Upcoming upcoming = f.memory(0, next, inputs.channels(last ? 0 : i + 1));
        const Spectrum a = inputs.spectrum(i, mine.first - wave.first);
        multiply_spectra(a, filter.on(filters[worker]), sum.on(sums[worker]), mine.count,
                         channels.count, some.count, i > 0, upcoming);
      }
      if (!restore_output(c, mine, some, sum.on(sums[worker]))) sound = false;
    });
  }
  return sound;
}

// The weight gradient is a sum over tiles of the input's spectrum times the gradient's.
class WeightGradient {
 public:
  WeightGradient(Context& context, const Convolution& c, const FilterGradient& gradient)
      : context_(context),
        c_(c),
        gradient_(gradient),
        tiles_(all_tiles(c)),
        wave_step_(even_step(tiles_.count, kWaveTiles, 1)),
        // With one wave, a block of sums is finished while it is in the cache.
        by_block_(wave_step_ == tiles_.count),
        inputs_(context, wave_step_, c.filter.depth, per_megabyte_of_level_2(by_block_ ? 48 : 64)),
        gradients_(context, wave_step_, c.filter.columns, kTileColumns),
        sum_(Spectrum::of(inputs_.step(), gradients_.step())),
        taps_(context, kTaps * inputs_.step() * gradients_.step()) {}

  bool run() {
    const int64_t blocks = inputs_.blocks() * gradients_.blocks();
    auto* sums = context_.scratch<float>((by_block_ ? context_.workers() : blocks) * sum_.size());
    for (int64_t w = 0; w * wave_step_ < tiles_.count; ++w) {
      const Range wave = tiles_.piece(w, wave_step_);
      inputs_.fill(context_, c_, wave, transform_input);
      gradients_.fill(context_, c_, wave, transform_gradient);
      if (by_block_) break;
      context_.parallel_for(kPositions, [&](int64_t position, int) {
        for (int64_t block = 0; block < blocks; ++block)
          add_up(block, position, wave.count, w > 0, sum_.on(sums + block * sum_.size()));
      });
    }
    context_.parallel_for(blocks, [&](int64_t block, int worker) {
      const Spectrum sum = sum_.on(sums + (by_block_ ? worker : block) * sum_.size());
      for (int64_t p = 0; by_block_ && p < kPositions; ++p)
        add_up(block, p, tiles_.count, false, sum,
               share(gradient_.memory(columns(block), channels(block)), p));
      write(block, sum, taps_[worker]);
    });
    return sound_;
  }

 private:
  static constexpr int64_t kWaveTiles = 96;

  void add_up(int64_t block, int64_t position, int64_t tiles, bool add, const Spectrum& sum,
              const Upcoming& upcoming = {}) const {
    const int64_t i = block % inputs_.blocks();
    const int64_t j = block / inputs_.blocks();
    multiply({.rows = inputs_.channels(i).count,
              .columns = round_up(gradients_.channels(j).count, kPanelWidth),
              .depth = tiles,
              .a = inputs_.spectrum(i).matrix(position).transposed(),
              .b = gradients_.spectrum(j).panels(position),
              .c = sum.at(position),
              .c_stride = sum.width,
              .addend = add ? sum.at(position) : nullptr,
              .addend_stride = sum.width,
              .scale = scale_at(position),
              .upcoming = upcoming});
  }

  Range channels(int64_t block) const { return inputs_.channels(block % inputs_.blocks()); }
  Range columns(int64_t block) const { return gradients_.channels(block / inputs_.blocks()); }

  void write(int64_t block, const Spectrum& sum, float* buffer) {
    const FilterSums taps{buffer, sum.width, kTaps * sum.width};
    if (!restore_filter(sum, channels(block).count, columns(block).count, taps)) sound_ = false;
    gradient_.write(taps, columns(block), channels(block));
  }

  Context& context_;
  const Convolution& c_;
  FilterGradient gradient_;
  Range tiles_;
  int64_t wave_step_;
  bool by_block_;
  SharedTiles inputs_;
  SharedTiles gradients_;
  Spectrum sum_;
  WorkerBuffers taps_;
  std::atomic<bool> sound_ = true;
};

}  // namespace

bool suits_winograd(const Convolution& c) {
  constexpr Axes kOnes{1, 1, 1};
  const Filter& f = c.filter;
  if (c.depthwise || c.window.axes != 2 || c.kernel != Axes{1, 3, 3} || c.window.stride != kOnes ||
      c.window.dilation != kOnes || f.groups != 1 || std::min(f.depth, f.columns) < kPanelWidth) {
    return false;
  }
  // Transforming the weights costs as much as this many tiles, and an image as this many channels.
  // It multiplies in float32, so for bfloat16 it widens them first, and races a faster kernel.
  const bool has_pairs = f.halves != nullptr && multiplies_pairs();
  const double filter_cost = has_pairs ? 12 : 6;
  constexpr double kImageCost = 12;
  const double tiles = all_tiles(c).count * (1 + kImageCost / f.depth + kImageCost / f.columns);
  return kPositions * (tiles + filter_cost) < (has_pairs ? 0.55 : 1) * kTaps * c.output.pixels();
}

bool convolve_by_winograd(Context& context, const Convolution& c) {
  if (!has_narrow_tiles(context, c.input, c.output.size, input_shift(c))) return false;
  // Its spectrum is worth keeping whole, in the last-level cache.
  const bool small_filter =
      kPositions * c.filter.depth * c.filter.columns * sizeof(float) <= last_level_bytes() / 4;
  return small_filter && all_tiles(c).count >= 12 * context.workers()
             ? convolve_with_shared_filter(context, c)
             : convolve_with_shared_input(context, c);
}

bool weight_gradient_by_winograd(Context& context, const Convolution& c,
                                 const FilterGradient& gradient) {
  return has_narrow_tiles(context, c.input, c.output.size, input_shift(c)) &&
         has_narrow_tiles(context, c.output, c.output.size, {0, 1, 1}) &&
         WeightGradient(context, c, gradient).run();
}

}  // namespace ortbridge::kernels
