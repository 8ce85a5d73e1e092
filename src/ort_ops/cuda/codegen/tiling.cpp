#include "ort_ops/cuda/codegen/tiling.h"

#include <algorithm>
#include <bit>

#include "schema/cuda_nodes.h"

namespace ortbridge::cuda {
namespace {

using Axis = Tiling::Axis;
constexpr int kWarp = 32, kBlock = 256, kLargestBlock = 1024, kVectorBytes = 16;

int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The least power of two that reaches `count`, but no more than `most`.
int threads_for(int64_t count, int most) {
  return static_cast<int>(
      std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, most))));
}

int64_t count_of(const std::vector<Axis>& axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

// Joins the axis to the one before it if all operands step evenly through both.
void append(std::vector<Axis>& axes, const Axis& next) {
  const auto continues = [&](int64_t outer, int64_t inner) { return outer == inner * next.size; };
  if (!axes.empty() && std::ranges::equal(axes.back().strides, next.strides, continues)) {
    axes.back() = {axes.back().size * next.size, next.strides};
  } else {
    axes.push_back(next);
  }
}

void collect_axes(Tiling& tiling, const KernelSpec& program, const kernels::Dims& shape,
                  std::span<const Operand> operands) {
  std::vector<int64_t> reach(operands.size());
  tiling.accesses.resize(operands.size());
  for (int d = 0; d < shape.size(); ++d) {
    if (shape[d] == 1) continue;
    tiling.lanes_kept = program.reduces() && std::ranges::count(program.axes, d) == 0;
    Axis axis{shape[d], {}};
    for (size_t i = 0; i < operands.size(); ++i) {
      const Operand& operand = operands[i];
      reach[i] += (shape[d] - 1) * axis.strides.emplace_back(operand.strides[d]);
      // An empty operand has nothing to read before the walk.
      const bool is_empty = operand.data == nullptr && !operand.first_position;
      tiling.accesses[i].varies |= !tiling.lanes_kept && (operand.strides[d] != 0 || is_empty);
    }
    append(tiling.lanes_kept ? tiling.kept : tiling.walked, axis);
  }
  reach.push_back(shape.product());
  reach.push_back(count_of(tiling.kept));
  tiling.wide = std::ranges::max(reach) >= int64_t{1} << 30;
}

// Whether each of an operand's vectors along the last of `axes` would be one aligned access.
bool packs(const Tiling& tiling, const Axis& last, const Operand& operand, size_t i, int lanes) {
  const auto width = static_cast<int64_t>(size_of(operand.dtype));
  const int64_t alignment = std::min<int64_t>(width * lanes, kVectorBytes);
  const auto is_aligned = [&](const Axis& axis) {
    return &axis == &last || axis.strides[i] * width % alignment == 0;
  };
  return lanes > 1 && last.strides[i] == 1 && !operand.first_position &&
         reinterpret_cast<uintptr_t>(operand.data) % alignment == 0 &&
         std::ranges::all_of(tiling.kept, is_aligned) &&
         std::ranges::all_of(tiling.walked, is_aligned);
}

// A long row whose length is odd may still start on a vector, as a padded one does. Its last vector
// is then read whole. That is one aligned access, so it cannot leave the row's page.
bool may_end_in_part_of_a_vector(const Tiling& tiling, const KernelSpec& program,
                                 std::span<const Operand> operands) {
  constexpr int64_t kLongRow = 1024;
  if (tiling.lanes_kept || program.has_partials() ||
      (program.reduces() && tiling.walked.size() > 1)) {
    return false;
  }
  const Axis& last = tiling.walked.back();
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool moves = last.strides[i] != 0 && !operands[i].first_position;
    if (moves && (!packs(tiling, last, operands[i], i, tiling.lanes) ||
                  size_of(operands[i].dtype) * tiling.lanes > kVectorBytes)) {
      return false;
    }
  }
  return last.size >= kLongRow;
}

void choose_lanes(Tiling& tiling, const KernelSpec& program, std::span<const Operand> operands) {
  std::vector<Axis>& axes = tiling.lanes_kept ? tiling.kept : tiling.walked;
  if (axes.empty() || axes.back().size == 0) return;
  Axis& last = axes.back();
  tiling.lanes = 4;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (last.strides[i] == 1 && size_of(operands[i].dtype) < 4) tiling.lanes = 8;
  }
  if (may_end_in_part_of_a_vector(tiling, program, operands)) {
    tiling.last_lanes = static_cast<int>(last.size % tiling.lanes);
  } else {
    while (last.size % tiling.lanes != 0) tiling.lanes /= 2;
  }
  last.size = ceil_div(last.size, tiling.lanes);
  for (size_t i = 0; i < operands.size(); ++i) {
    tiling.accesses[i].packed = packs(tiling, last, operands[i], i, tiling.lanes);
    tiling.accesses[i].lane_stride = last.strides[i];
    last.strides[i] *= tiling.lanes;
  }
}

void tile_elements(Tiling& tiling) {
  tiling.walking_threads = std::max(kWarp, threads_for(tiling.walk_length(), kBlock));
  tiling.unroll = tiling.walk_length() < 65536 ? 1 : std::min(4, 8 / tiling.lanes);
  tiling.splits = ceil_div(tiling.walk_length(), tiling.walking_threads * tiling.unroll);
}

// A row that fits stays in registers, with as few threads as will hold it: one warp needs no
// barrier. Few rows are in flight where each thread also sums its columns, so those take more
// threads.
void tile_rows(Tiling& tiling, const KernelSpec& program, int multiprocessors) {
  const int64_t length = tiling.walk_length();
  const int held = std::min(8, (program.has_partials() ? 8 : 24) / tiling.lanes);
  const int most = program.has_partials() ? kLargestBlock : kLargestBlock / 2;
  if (length <= held * most) {
    tiling.walking_threads =
        std::max(threads_for(length, kWarp), threads_for(ceil_div(length, held), most));
    tiling.unroll =
        static_cast<int>(std::max<int64_t>(1, ceil_div(length, tiling.walking_threads)));
    tiling.kept_threads = std::max(1, kBlock / 2 / tiling.walking_threads);
    return;
  }
  const bool few_blocks = !program.is_one_walk() && tiling.kept_count() < multiprocessors;
  tiling.walking_threads = few_blocks ? kLargestBlock : program.is_one_walk() ? kBlock : 2 * kBlock;
  tiling.unroll = std::min(8, 16 / tiling.lanes);
}

void tile_columns(Tiling& tiling, const KernelSpec& program) {
  tiling.unroll = tiling.lanes == 8 && program.input_count > 1 ? 2 : 4;
  const int across = threads_for(tiling.kept_count(), kWarp);
  tiling.walking_threads =
      threads_for(ceil_div(tiling.walk_length(), tiling.unroll), kBlock / across);
  tiling.kept_threads = kBlock / tiling.walking_threads;
  tiling.unroll = static_cast<int>(std::clamp<int64_t>(
      ceil_div(tiling.walk_length(), tiling.walking_threads), 1, tiling.unroll));
}

}  // namespace

int64_t Tiling::kept_count() const { return count_of(kept); }
int64_t Tiling::walk_length() const { return count_of(walked); }

bool Tiling::loops() const {
  return walk_length() == 0 || walk_length() > splits * walking_threads * unroll;
}

Tiling tile(const KernelSpec& program, const kernels::Dims& shape,
            std::span<const Operand> operands, int multiprocessors) {
  Tiling tiling;
  collect_axes(tiling, program, shape, operands);
  choose_lanes(tiling, program, operands);
  if (!program.reduces()) {
    tile_elements(tiling);
    return tiling;
  }
  tiling.lanes_kept ? tile_columns(tiling, program) : tile_rows(tiling, program, multiprocessors);
  tiling.kept_blocks =
      ceil_div(program.has_partials() ? kPartialRows : tiling.kept_count(), tiling.kept_threads);
  if (program.is_one_walk() && tiling.kept_blocks > 0) {
    // A second kernel is worth it if each block still takes a few steps.
    constexpr int kBlocksEach = kThreadsEach / kBlock, kLeastSteps = 4;
    const int64_t steps = tiling.walk_length() / (tiling.walking_threads * tiling.unroll);
    tiling.splits = std::max<int64_t>(
        1, std::min(kBlocksEach * multiprocessors / tiling.kept_blocks, steps / kLeastSteps));
  }
  return tiling;
}

Tiling tile_splits(const Tiling& first) {
  Tiling second{.kept = first.kept, .accesses = first.accesses, .lanes_kept = true};
  for (size_t i = 0; i < first.accesses.size(); ++i) {
    if (first.lanes_kept) second.kept.back().strides[i] = first.accesses[i].lane_stride;
    second.accesses[i].packed = false;
  }
  if (first.lanes_kept) second.kept.back().size *= first.lanes;
  second.walked = {{first.splits, std::vector<int64_t>(first.accesses.size())}};
  second.kept_threads = threads_for(second.kept_count(), kWarp / 4);
  second.walking_threads = kBlock / second.kept_threads;
  second.kept_blocks = ceil_div(second.kept_count(), second.kept_threads);
  second.wide = first.wide;
  return second;
}

}  // namespace ortbridge::cuda
