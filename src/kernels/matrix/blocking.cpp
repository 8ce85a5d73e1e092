#include "kernels/matrix/blocking.h"

#include <unistd.h>

#include <algorithm>

#include "kernels/matrix/tile.h"

namespace ortbridge::kernels {
namespace {

// The L2 cache also holds the next block, as it arrives, and the rows that stream through.
int64_t block_floats() {
  static const int64_t floats = [] {
    int64_t bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return std::clamp<int64_t>(bytes > 0 ? bytes : 1 << 20, 256 << 10, 2 << 20) / 4 / sizeof(float);
  }();
  return floats;
}

// The size of equal pieces of `count`: a multiple of `step`, and no more than about `most`.
int64_t even_piece(int64_t count, int64_t most, int64_t step) {
  return round_up(ceil_div(count, ceil_div(count, std::max(most, step))), step);
}

// With so few rows each element of the right operand is used as it streams by.
Blocking for_streaming(const ProductSize& size, Reading reading, int team) {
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

}  // namespace

Blocking choose_blocking(const ProductSize& size, Reading reading, int team) {
  const bool streams = reading == Reading::rows || (reading == Reading::dots && size.rows <= 24) ||
                       (reading == Reading::packed && size.rows <= kTileRows);
  if (streams) return for_streaming(size, reading, team);

  Blocking blocking;
  blocking.depth = even_piece(size.depth, 768, kPanelWidth);
  blocking.columns = even_piece(
      size.columns,
      std::min<int64_t>(block_floats() / blocking.depth, 512) / kTileColumns * kTileColumns,
      kTileColumns);
  blocking.band_rows = even_piece(size.rows, 1024, kTileRows);
  if (size.depth <= blocking.depth) {
    blocking.task_rows = even_piece(blocking.band_rows, 48, kTileRows);
    return blocking;
  }
  // Each task packs its own blocks, so tasks are only made smaller to share them out evenly.
  const auto waste = [&] {
    const int64_t tasks = size.batches * ceil_div(size.columns, blocking.columns) *
                          ceil_div(size.rows, blocking.band_rows);
    return static_cast<double>(ceil_div(tasks, team) * team * blocking.columns *
                               blocking.band_rows) /
           static_cast<double>(size.batches * round_up(size.columns, kPanelWidth) * size.rows);
  };
  while (team > 1 && waste() > 1.08) {
    if (blocking.columns > kTileColumns) {
      blocking.columns -= kTileColumns;
    } else if (blocking.band_rows > 48) {
      blocking.band_rows =
          round_up(ceil_div(size.rows, ceil_div(size.rows, blocking.band_rows) * 2), kTileRows);
    } else {
      break;
    }
  }
  blocking.task_rows = blocking.band_rows;
  return blocking;
}

}  // namespace ortbridge::kernels
