#include "kernels/gemm/matmul.h"

#include <algorithm>
#include <cstring>

#include "kernels/gemm/blocking.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/few_rows.h"
#include "kernels/gemm/shares.h"
#include "kernels/gemm/stack.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {

namespace {

// Rows are multiplied, and those of a transposed left operand copied, this many at a time: an odd
// number of cache lines.
constexpr int64_t kStripRows = 48;
// The tiles of this many rows have time to fetch one block.
constexpr int64_t kFetchingRows = 120;

// Lines this many floats apart compete for a few sets of the cache.
bool crowds_the_cache(int64_t stride) { return stride > 0 && stride % 256 == 0; }

Matrix matrix_at(const Tensor& tensor, int64_t batch) {
  return {tensor.as<float>() + matrix_offset(tensor, batch), tensor.strides[-2],
          tensor.strides[-1]};
}

Reading choose_reading(const Matmul& p, const MatmulSize& size) {
  if (p.packed) return Reading::packed;
  const bool contiguous_sums = p.a.strides[-1] == 1 && p.b.strides[-2] == 1;
  if (contiguous_sums && size.depth >= kPanelWidth &&
      (size.rows <= std::min<int64_t>(16, size.depth / 8) || size.columns <= 8)) {
    return Reading::dots;
  }
  if (p.b.strides[-1] != 1) return Reading::packing;
  const bool fits_l1 = size.depth * p.b.strides[-2] <= 4096;
  if (fits_l1 && size.columns % kPanelWidth == 0) return Reading::in_place;
  if (size.rows <= 24 && !p.pairs) return Reading::rows;
  return Reading::packing;
}

// Part of the right operand.
struct Block {
  int64_t batch;
  int64_t k;
  int64_t column;
};

class Run {
 public:
  Run(Context& context, const Matmul& product, const MatmulSize& size, std::span<char>& workspace)
      : p_(product),
        size_(size),
        reading_(choose_reading(product, size)),
        // Reading an element of b from beyond the L2 cache takes as long as several rows' sums.
        team_(team_for(context, static_cast<double>(size.batches) * size.depth *
                                    std::max<int64_t>(size.rows, 8) *
                                    std::max<int64_t>(size.columns, 8))),
        blocking_(choose_blocking(size, reading_, team_)),
        copies_a_(p_.a.strides[-2] == 1 && crowds_the_cache(p_.a.strides[-1]) &&
                  reading_ != Reading::dots && size.columns > kTileColumns),
        bands_(ceil_div(size.rows, blocking_.band_rows)),
        column_blocks_(ceil_div(size.columns, blocking_.columns)),
        band_tasks_(ceil_div(blocking_.band_rows, blocking_.task_rows)) {
    panel_floats_ =
        reading_ == Reading::packing ? packed_size(blocking_.depth, blocking_.columns) : 0;
    strip_floats_ = copies_a_ ? kStripRows * blocking_.depth : 0;
    const int64_t floats =
        panel_floats_ + strip_floats_ + (p_.c.data ? 0 : blocking_.task_rows * blocking_.columns);
    if (floats == 0) return;
    member_bytes_ = sizeof(Holding) + floats * sizeof(float);
    const int64_t bytes = team_ * member_bytes_;
    if (std::ssize(workspace) < bytes) workspace = std::span(context.scratch<char>(bytes), bytes);
    scratch_ = workspace.data();
    for (int member = 0; member < team_; ++member) new (holding(member)) Holding;
  }

  void start(Context& context) const {
    run_in_shares(context, team_, size_.batches * bands_ * column_blocks_ * band_tasks_,
                  [this](int64_t task, int member) { run_task(task, member); });
  }

 private:
  // Heads a member's scratch memory, and says which block has been packed there.
  struct alignas(64) Holding {
    const float* source = nullptr;
    int64_t depth = 0;
    int64_t columns = 0;
  };

  Holding* holding(int member) const {
    return reinterpret_cast<Holding*>(scratch_ + member * member_bytes_);
  }
  float* floats(int member) const { return reinterpret_cast<float*>(holding(member) + 1); }

  int64_t depth_of(const Block& block) const {
    return std::min(blocking_.depth, size_.depth - block.k);
  }
  int64_t columns_of(const Block& block) const {
    return std::min(blocking_.columns, size_.columns - block.column);
  }
  Matrix source_of(const Block& block) const {
    return matrix_at(p_.b, block.batch).from(block.k, block.column);
  }
  Panels frozen_panels() const { return packed_panels(p_.b.as<float>(), p_.b.shape[1]); }
  Block first_block(int64_t index) const {
    return {index / column_blocks_ / bands_, 0, index % column_blocks_ * blocking_.columns};
  }

  Panels panels_of(const Block& block, int member) const {
    if (p_.packed) return frozen_panels().from(block.k, block.column);
    const Matrix source = source_of(block);
    if (reading_ == Reading::in_place) return {source.data, source.row_stride};
    const Holding wanted{source.data, depth_of(block), columns_of(block)};
    Holding& held = *holding(member);
    if (held.source != wanted.source || held.depth != wanted.depth ||
        held.columns != wanted.columns) {
      pack_panels(source, wanted.depth, wanted.columns, floats(member));
      held = wanted;
    }
    return packed_panels(floats(member), wanted.depth);
  }

  static Upcoming memory_of(const Matrix& part, int64_t rows, int64_t columns) {
    if (part.column_stride == 1) return {part.data, rows, columns, part.row_stride};
    if (part.row_stride == 1) return {part.data, columns, rows, part.column_stride};
    return {};
  }

  Upcoming memory_of(const Block& block) const {
    const int64_t depth = depth_of(block);
    const int64_t columns = columns_of(block);
    if (p_.packed) {
      const Panels panels = frozen_panels().from(block.k, block.column);
      return {panels.data, ceil_div(columns, kPanelWidth), depth * kPanelWidth,
              panels.panel_stride};
    }
    return memory_of(source_of(block), depth, columns);
  }

  // The part of `whole` that rows [begin, end) out of `rows` fetch.
  static Upcoming part_of(const Upcoming& whole, int64_t begin, int64_t end, int64_t rows) {
    if (whole.runs > 1 && whole.stride == whole.length) {
      return part_of({whole.data, 1, whole.runs * whole.length, 0}, begin, end, rows);
    }
    if (whole.runs * kPanelWidth < whole.length && whole.runs < 32) {
      const int64_t first = whole.length * begin / rows;
      return {whole.data + first, whole.runs, whole.length * end / rows - first, whole.stride};
    }
    const int64_t first = whole.runs * begin / rows;
    return {whole.data + first * whole.stride, whole.runs * end / rows - first, whole.length,
            whole.stride};
  }

  Matrix strip_of(const Matrix& a, int64_t rows, int64_t depth, int member) const {
    if (!copies_a_ || rows < kStripRows) return a;
    float* strip = floats(member) + panel_floats_;
    for (int64_t k = 0; k < depth; ++k) {
      std::memcpy(strip + k * kStripRows, a.from(0, k).data, kStripRows * sizeof(float));
    }
    return {strip, 1, kStripRows};
  }

  void run_task(int64_t task, int member) const {
    const int64_t index = task / band_tasks_;
    const int64_t band = index / column_blocks_ % bands_ * blocking_.band_rows;
    const int64_t band_rows = std::min(blocking_.band_rows, size_.rows - band);
    const int64_t begin = task % band_tasks_ * blocking_.task_rows;
    const int64_t end = std::min(begin + blocking_.task_rows, band_rows);
    if (begin >= end) return;

    Block block = first_block(index);
    const Matrix a = matrix_at(p_.a, block.batch).from(band, 0);
    const Matrix addend =
        p_.addend ? matrix_at(*p_.addend, block.batch).from(band, block.column) : Matrix();
    const int64_t c_stride = p_.c.data ? size_.columns : blocking_.columns;
    float* c = p_.c.data ? p_.c.as<float>() + (block.batch * size_.rows + band + begin) * c_stride +
                               block.column
                         : floats(member) + panel_floats_ + strip_floats_;
    for (; block.k < size_.depth; block.k += blocking_.depth) {
      TileMatmul tile{.columns = columns_of(block),
                      .depth = depth_of(block),
                      .c_stride = c_stride,
                      .scale = p_.scale,
                      .pairs = p_.pairs};
      Upcoming next;
      const bool in_panels = reading_ != Reading::dots && reading_ != Reading::rows;
      if (in_panels) tile.b = panels_of(block, member);
      if (in_panels && size_.rows > kTileRows) {
        if (block.k + blocking_.depth < size_.depth) {
          next = memory_of({block.batch, block.k + blocking_.depth, block.column});
        } else if (index + 1 < size_.batches * bands_ * column_blocks_) {
          next = memory_of(first_block(index + 1));
        }
      }
      for (int64_t row = begin; row < end; row += kStripRows) {
        tile.rows = std::min(kStripRows, end - row);
        tile.a = strip_of(a.from(row, block.k), tile.rows, tile.depth, member);
        tile.c = c + (row - begin) * c_stride;
        tile.addend = block.k > 0 ? tile.c : addend.from(row, 0).data;
        tile.addend_stride = block.k > 0 ? c_stride : addend.row_stride;
        if (reading_ == Reading::dots) {
          multiply_by_dots(tile, source_of(block));
        } else if (reading_ == Reading::rows) {
          multiply_by_rows(tile, source_of(block));
        } else {
          // The band's last rows fetch the next block, and the others the rows that follow them.
          const int64_t lead = std::max<int64_t>(band_rows - kFetchingRows, 0);
          if (row + tile.rows > lead) {
            tile.upcoming =
                part_of(next, std::max(row, lead) - lead, row + tile.rows - lead, band_rows - lead);
          } else {
            tile.upcoming = memory_of(a.from(row + tile.rows, block.k), kStripRows, tile.depth);
          }
          multiply(tile);
        }
        if (p_.epilogue != nullptr && block.k + tile.depth == size_.depth) {
          p_.epilogue->run(band + row, block.column, tile.rows, tile.columns,
                           rectangle_at(tile.c, c_stride));
        }
      }
    }
  }

  const Matmul& p_;
  MatmulSize size_;
  Reading reading_;
  int team_;
  Blocking blocking_;
  bool copies_a_;
  int64_t bands_;
  int64_t column_blocks_;
  int64_t band_tasks_;
  int64_t panel_floats_ = 0;
  int64_t strip_floats_ = 0;
  int64_t member_bytes_ = 0;
  char* scratch_ = nullptr;
};

}  // namespace

void run_matmul(Context& context, const Matmul& product, std::span<char>& workspace) {
  const int64_t rows = product.c.shape[-2];
  const int64_t columns = product.c.shape[-1];
  const MatmulSize size{product.c.numel() / (rows * columns), rows, columns, product.a.shape[-1],
                        product.b.strides[-1] == 1};
  Run(context, product, size, workspace).start(context);
}

}  // namespace ortbridge::kernels
