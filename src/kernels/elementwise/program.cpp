// Runs a program. A tile of each live value lies in a slot of a workspace on the stack, unless it
// can be read from its input, or written to its output, where it is.
#include "kernels/elementwise/program.h"

#include <algorithm>
#include <bit>

namespace ortbridge::kernels::pointwise {
namespace {

constexpr int64_t kWorkspaceBytes = 32768;
constexpr int64_t kLargestTile = 1024;
static_assert(Program::kMostValues * kSplatLanes * sizeof(int64_t) <= kWorkspaceBytes);

}  // namespace

void Program::assign_slots() {
  const int count = static_cast<int>(values_.size());
  for (int i = 0; i < count; ++i) {
    for (int k = 0; k < values_[i].operand_count; ++k) {
      values_[values_[i].operands[k]].last_reader = i;
    }
  }
  for (int index : stores_) values_[index].last_reader = count;

  std::vector<int> busy_until;
  size_t widest = 1;
  for (int i = 0; i < count; ++i) {
    Term& value = values_[i];
    if (value.kind == Kind::constant || value.last_reader < 0) continue;
    auto slot = std::ranges::find_if(busy_until, [i](int reader) { return reader < i; });
    if (slot == busy_until.end()) slot = busy_until.emplace(slot);
    *slot = value.last_reader;
    value.slot = static_cast<int>(slot - busy_until.begin());
    widest = std::max(widest, size_of(value.dtype));
  }
  const size_t fitting = kWorkspaceBytes / (widest * std::max<size_t>(busy_until.size(), 1));
  tile_elements_ = std::min<int64_t>(kLargestTile, std::bit_floor(fitting));
  slot_bytes_ = tile_elements_ * widest;
}

class Program::Runner {
 public:
  Runner(const Program& program, std::span<const Rectangle> windows)
      : program_(program),
        windows_(windows.data()),
        targets_(windows.data() + program.inputs_.size() + program.random_steps_.size()),
        simd_(static_cast<int>(simd_target())) {
    const int count = static_cast<int>(program.values_.size());
    for (int i = 0; i < count; ++i) {
      const Term& value = program.values_[i];
      if (value.kind == Kind::constant) {
        tiles_[i] = {program.constants_[value.source].bytes, 0, 0};
      } else if (value.last_reader >= 0) {
        schedule_[length_++] = {i, value.store >= 0 && can_write_directly(i)};
      }
    }
  }

  void run_tile(int64_t row, int64_t column, int64_t rows, int64_t columns) {
    row_ = row;
    column_ = column;
    rows_ = rows;
    columns_ = columns;
    for (const Entry& entry : std::span(schedule_, length_)) {
      const Term& value = program_.values_[entry.index];
      Rows place{workspace_ + value.slot * program_.slot_bytes_, columns, 1};
      if (entry.direct && in_place(targets_[value.store])) {
        place = rows_of(targets_[value.store], value.dtype);
      }
      tiles_[entry.index] = value.kind == Kind::input ? load(value, place) : compute(value, place);
    }
    for (size_t i = 0; i < program_.stores_.size(); ++i) store(program_.stores_[i], targets_[i]);
  }

 private:
  struct Entry {
    int index;
    bool direct;
  };

  // Not while an input in the same memory has yet to be read.
  bool can_write_directly(int index) const {
    const Term& result = program_.values_[index];
    if (result.kind == Kind::input) return windows_[result.source].column_stride != 0;
    return std::ranges::none_of(program_.values_, [&](const Term& value) {
      return value.kind == Kind::input && value.last_reader > index &&
             windows_[value.source].data == targets_[result.store].data;
    });
  }

  // Short rows with gaps between them are packed, so that the steps work on whole vectors.
  bool in_place(const Rectangle& window) const {
    return window.column_stride == 1 &&
           (columns_ >= kSplatLanes || rows_ == 1 || window.row_stride == columns_);
  }

  Rows rows_of(const Rectangle& window, DType dtype) const {
    return {window.from(row_, column_).start(size_of(dtype)), window.row_stride, 1};
  }

  Rows load(const Term& value, Rows place) const {
    const Rectangle& window = windows_[value.source];
    if (in_place(window)) return rows_of(window, value.dtype);
    int64_t rows = rows_;
    int64_t columns = columns_;
    if (window.column_stride == 0 && (columns >= kSplatLanes || window.row_stride == 0)) {
      rows = window.row_stride == 0 ? 1 : rows;
      columns = kSplatLanes;
      place = {place.data, window.row_stride == 0 ? 0 : kSplatLanes, 0};
    }
    copy_rectangle(rows, columns, size_of(value.dtype), window.from(row_, column_),
                   rectangle_at(place.data, place.stride));
    return place;
  }

  Rows compute(const Term& value, const Rows& place) const {
    Tile tile;
    tile.rows = rows_;
    tile.columns = columns_;
    tile.result = const_cast<void*>(place.data);
    tile.result_stride = place.stride;
    if (value.kind == Kind::random) {
      const Rectangle& seed = windows_[program_.random_steps_[value.source].seed];
      const Rectangle& positions = windows_[program_.inputs_.size() + value.source];
      fill_random(tile, static_cast<int64_t*>(seed.data)[seed.offset],
                  positions.from(row_, column_), value.drop_rate);
      return place;
    }
    bool one_row = place.stride == columns_;
    for (int k = 0; k < value.operand_count; ++k) {
      const Rows& operand = tile.operands[k] = tiles_[value.operands[k]];
      one_row &= operand.stride == operand.advance * columns_;
    }
    if (one_row) {
      tile.rows = 1;
      tile.columns = rows_ * columns_;
    }
    value.steps[simd_](tile);
    return place;
  }

  void store(int index, const Rectangle& window) const {
    const size_t width = size_of(program_.values_[index].dtype);
    const Rows& tile = tiles_[index];
    const Rectangle target = window.from(row_, column_);
    if (tile.data == target.start(width)) return;
    copy_rectangle(rows_, columns_, width, rectangle_at(tile.data, tile.stride, tile.advance),
                   target);
  }

  alignas(64) char workspace_[kWorkspaceBytes];
  Rows tiles_[kMostValues];
  Entry schedule_[kMostValues];
  const Program& program_;
  const Rectangle* windows_;
  const Rectangle* targets_;
  int simd_;
  int length_ = 0;
  int64_t row_ = 0;
  int64_t column_ = 0;
  int64_t rows_ = 0;
  int64_t columns_ = 0;
};

void Program::run(int64_t rows, int64_t columns, std::span<const Rectangle> windows) const {
  const Chain::Extent done = chain_.run(rows, columns, windows);
  run_tiles(0, done.columns, done.rows, columns - done.columns, windows);
  run_tiles(done.rows, 0, rows - done.rows, columns, windows);
}

void Program::run_tiles(int64_t first_row, int64_t first_column, int64_t rows, int64_t columns,
                        std::span<const Rectangle> windows) const {
  if (rows <= 0 || columns <= 0) return;
  const bool transposed =
      rows >= kSplatLanes && std::ranges::any_of(windows, [](const Rectangle& w) {
        return w.column_stride > 1 && w.row_stride == 1;
      });
  const int64_t widest = transposed ? tile_elements_ / kSplatLanes : tile_elements_;
  const int64_t width = std::min(columns, widest);
  const int64_t height = tile_elements_ / width;
  Runner runner(*this, windows);
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += width) {
      runner.run_tile(first_row + row, first_column + column, std::min(height, rows - row),
                      std::min(width, columns - column));
    }
  }
}

}  // namespace ortbridge::kernels::pointwise
