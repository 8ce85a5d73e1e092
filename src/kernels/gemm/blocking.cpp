#include "kernels/gemm/blocking.h"

#include <algorithm>
#include <limits>
#include <tuple>

#include "kernels/core/caches.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

namespace {

// A longer run of float32 additions would lose more precision than other libraries' do.
constexpr int64_t kMostDepth = 1024;
// The left operand's rows of one band are read once for each block, from the L3 cache.
constexpr int64_t kBandRows = 1024;
constexpr int64_t kMostColumns = 256;

// The L2 cache also holds the next block, as it arrives, and the rows that stream through.
int64_t block_floats() { return level_2_bytes() / 4 / sizeof(float); }

int64_t most_depth() { return std::min(kMostDepth, block_floats() / kTileColumns); }

// The size of equal pieces of `count`: a multiple of `step`, and no more than about `most`.
int64_t even_piece(int64_t count, int64_t most, int64_t step) {
  return round_up(ceil_div(count, ceil_div(count, std::max(most, step))), step);
}

// With so few rows each element of the right operand is used as it streams by.
Blocking for_streaming(const MatmulSize& size, Reading reading, int team) {
  const int64_t pieces = ceil_div(team, size.batches);
  if (reading == Reading::rows) {
    const int64_t columns = std::min(ceil_div(size.columns, pieces), 8192 / size.rows);
    return {size.depth, even_piece(size.columns, columns, kPanelWidth), size.rows, size.rows};
  }
  const int64_t tasks = team == 1 ? 1 : 4 * pieces;
  const int64_t columns = std::min<int64_t>(ceil_div(size.columns, tasks), 1024);
  return {even_piece(size.depth, 2048, kPanelWidth),
          even_piece(size.columns, columns, kTileColumns), size.rows, size.rows};
}

// One block holds all the depth, so a thread packs it once for as many small tasks as it likes.
Blocking for_shallow(const MatmulSize& size) {
  constexpr int64_t kTaskRows = 48;
  const int64_t most = std::min<int64_t>(block_floats() / size.depth, kMostColumns);
  const int64_t band_rows = even_piece(size.rows, kBandRows, kTileRows);
  return {size.depth, even_piece(size.columns, most / kTileColumns * kTileColumns, kTileColumns),
          band_rows, even_piece(band_rows, kTaskRows, kTileRows)};
}

// With few rows the time goes on fetching the right operand, which is fastest in long runs.
Blocking for_long_runs(const MatmulSize& size, int team) {
  constexpr int64_t kRun = 384;
  const int64_t pieces = round_up(ceil_div(size.columns, kRun), team);
  const int64_t rows = round_up(size.rows, kTileRows);
  return {even_piece(size.depth, block_floats() / kRun, kPanelWidth),
          round_up(ceil_div(size.columns, pieces), kPanelWidth), rows, rows};
}

// The time until the last thread is done, in units of its own.
double cost_of(const MatmulSize& size, const Blocking& blocking, int team) {
  const int64_t tasks = size.batches * ceil_div(size.columns, blocking.columns) *
                        ceil_div(size.rows, blocking.band_rows);
  const auto rows = static_cast<double>(blocking.band_rows);
  const auto columns = static_cast<double>(blocking.columns);
  // Packing b, reading a again and reading c again, each as a share of the arithmetic.
  const double overhead = 8 / rows + 2 / columns + 8 / static_cast<double>(blocking.depth);
  const double thin_tiles = blocking.columns % kTileColumns == 0 ? 0 : 0.02;
  // Threads never run at quite the same speed, which costs part of a task.
  const double turns = static_cast<double>(ceil_div(tasks, team)) + (team > 1 ? 0.15 : 0);
  return turns * rows * columns * (1 + overhead + thin_tiles);
}

// Each task packs its own blocks, so tasks are large, and must share out evenly.
Blocking for_deep(const MatmulSize& size, int team) {
  Blocking best;
  double least = std::numeric_limits<double>::infinity();
  const int64_t fewest_bands = ceil_div(size.rows, kBandRows);
  for (int64_t columns = kPanelWidth;
       columns <= std::min(kMostColumns, round_up(size.columns, kPanelWidth));
       columns += kPanelWidth) {
    if (columns < 3 * kPanelWidth && columns < size.columns) continue;
    const int64_t depth =
        even_piece(size.depth, std::min(kMostDepth, block_floats() / columns), kPanelWidth);
    for (int64_t bands = fewest_bands; bands < 2 * fewest_bands * team; bands *= 2) {
      const int64_t rows = round_up(ceil_div(size.rows, bands), kTileRows);
      const Blocking candidate{depth, columns, rows, rows};
      const double cost = cost_of(size, candidate, team);
      if (cost < least) std::tie(best, least) = std::pair(candidate, cost);
    }
  }
  return best;
}

}  // namespace

Blocking choose_blocking(const MatmulSize& size, Reading reading, int team) {
  const bool streams = reading == Reading::rows || reading == Reading::stream ||
                       (reading == Reading::dots && size.rows <= 24) ||
                       (reading == Reading::packed && size.rows <= kTileRows);
  if (streams) return for_streaming(size, reading, team);
  if (reading == Reading::packing && size.row_major && size.rows <= 96 &&
      size.columns >= kMostColumns * team) {
    return for_long_runs(size, team);
  }
  return size.depth <= most_depth() ? for_shallow(size) : for_deep(size, team);
}

}  // namespace ortbridge::kernels
