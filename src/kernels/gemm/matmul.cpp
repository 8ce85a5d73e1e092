#include "kernels/gemm/matmul.h"

#include <algorithm>
#include <cstring>

#include "kernels/gemm/blocking.h"
#include "kernels/gemm/epilogue.h"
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
// Up to here, narrow weights are widened in registers, for each tile anew.
constexpr int64_t kStreamingRows = 36;

// Lines this many floats apart compete for a few sets of the cache.
bool crowds_the_cache(int64_t stride) { return stride > 0 && stride % 256 == 0; }

Matrix matrix_at(const Tensor& tensor, int64_t batch) {
  return {tensor.as<float>() + matrix_offset(tensor, batch), tensor.strides[-2],
          tensor.strides[-1]};
}

// How many rows of b go with one column of a.
int64_t rows_a_step(const Matmul& p) { return p.pairs && p.b.dtype == DType::bfloat16 ? 2 : 1; }

bool rows_continue(const Tensor& tensor, int axis) {
  return tensor.shape[-2] == 1 || tensor.strides[axis] == tensor.shape[-2] * tensor.strides[-2];
}

void join_rows(Tensor& tensor, int axis) {
  if (tensor.shape[-2] == 1) tensor.strides[-2] = tensor.strides[axis];
  tensor.shape[-2] *= std::exchange(tensor.shape[axis], 1);
}

// Matrices that share their right operand are the rows of one, if they lie evenly apart.
void join_batches(Matmul& p) {
  for (int axis = p.c.rank() - 3; axis >= 0; --axis) {
    if (p.c.shape[axis] == 1) continue;
    if (!p.packed && p.b.strides[axis] != 0) return;
    if (!rows_continue(p.a, axis) || (p.addend && !rows_continue(*p.addend, axis))) return;
    join_rows(p.a, axis);
    join_rows(p.c, axis);
    if (p.addend) join_rows(*p.addend, axis);
    if (!p.packed) p.b.shape[axis] = 1;
  }
}

// A panel would be mostly padding, so the large operand is to be read along its contiguous axis.
void suit_few_columns(Context& context, Matmul& p) {
  const int64_t columns = p.c.shape[-1];
  if (p.packed || columns > 8) return;
  if (p.a.strides[-1] == 1) {
    if (p.b.strides[-2] != 1 && p.a.shape[-2] >= 32 && p.a.shape[-1] >= 64) {
      p.b = transposed(context.dense(transposed(p.b)));
    }
  } else if (columns == 1 && !p.epilogue && p.a.dtype == p.b.dtype && p.a.strides[-2] == 1 &&
             (!p.addend || p.addend->strides[-2] == 1)) {
    p.a = transposed(std::exchange(p.b, transposed(p.a)));
    p.c = transposed(p.c);
    if (p.addend) p.addend = transposed(*p.addend);
  }
}

Reading choose_reading(const Matmul& p, const MatmulSize& size) {
  const bool is_narrow = p.b.dtype != DType::float32;
  if (p.packed) {
    return !is_narrow                    ? Reading::packed
           : size.rows <= kStreamingRows ? Reading::stream
                                         : Reading::packing;
  }
  if (p.pairs && is_narrow) return Reading::packing;
  const bool contiguous_sums = p.a.strides[-1] == 1 && p.b.strides[-2] == 1;
  if (contiguous_sums && size.depth >= kPanelWidth &&
      (size.rows <= std::min<int64_t>(16, size.depth / 8) || size.columns <= 8)) {
    return Reading::dots;
  }
  if (p.b.strides[-1] != 1) return Reading::packing;
  const bool fits_l1 = size.depth * p.b.strides[-2] <= 4096;
  if (fits_l1 && !is_narrow && size.columns % kPanelWidth == 0) return Reading::in_place;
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
  Run(Context& context, const Matmul& product, const MatmulSize& size, const Readers& readers,
      std::span<char>& workspace)
      : p_(product),
        readers_(readers),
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
    if (size_.rows <= kMostWaitingRows && size_.batches == 1 &&
        (p_.packed || reading_ == Reading::dots)) {
      const int64_t elements = p_.packed ? ceil_div(size_.columns, kPanelWidth) * p_.b.strides[0]
                                         : size_.columns * p_.b.strides[-1];
      context.will_stream(p_.b.data, elements * width());
    }
    run_in_shares(context, team_, size_.batches * bands_ * column_blocks_ * band_tasks_,
                  [this](int64_t task, int member) { run_task(task, member); });
  }

 private:
  // Heads a member's scratch memory, and says which block has been packed there.
  struct alignas(64) Holding {
    const char* source = nullptr;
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
  int64_t width() const { return size_of(p_.b.dtype); }
  // Of packed weights: see Readers. Each step along the depth takes one row of a panel.
  Rectangle source_of(const Block& block) const {
    if (p_.packed) {
      return Rectangle{p_.b.data, kPanelWidth, p_.b.strides[0], 0}.from(block.k,
                                                                        block.column / kPanelWidth);
    }
    return Rectangle{p_.b.data, p_.b.strides[-2], p_.b.strides[-1],
                     matrix_offset(p_.b, block.batch)}
        .from(block.k * rows_a_step(p_), block.column);
  }
  int64_t rows_in(const Block& block) const {
    const int64_t each = rows_a_step(p_);
    return each == 1 ? depth_of(block)
                     : std::min(each * depth_of(block), p_.b.shape[-2] - each * block.k);
  }
  Block first_block(int64_t index) const {
    return {index / column_blocks_ / bands_, 0, index % column_blocks_ * blocking_.columns};
  }

  Panels panels_of(const Block& block, int member) const {
    const Rectangle source = source_of(block);
    const char* start = source.start(width());
    if (reading_ != Reading::packing) {
      return {reinterpret_cast<const float*>(start), source.row_stride,
              p_.packed ? source.column_stride : kPanelWidth};
    }
    const Holding wanted{start, depth_of(block), columns_of(block)};
    Holding& held = *holding(member);
    if (held.source != wanted.source || held.depth != wanted.depth ||
        held.columns != wanted.columns) {
      (p_.packed ? readers_.unpack : readers_.to_panels)(source, rows_in(block), wanted.columns,
                                                         floats(member));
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
    const int64_t depth = rows_in(block);
    const int64_t columns = columns_of(block);
    const Rectangle source = source_of(block);
    const Matrix part{reinterpret_cast<const float*>(source.start(width())), source.row_stride,
                      source.column_stride};
    Upcoming memory = p_.packed ? Upcoming{part.data, ceil_div(columns, kPanelWidth),
                                           depth * kPanelWidth, part.column_stride}
                                : memory_of(part, depth, columns);
    // It counts in floats.
    memory.length = ceil_div(memory.length * width(), sizeof(float));
    memory.stride = memory.stride * width() / 4;
    return memory;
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
    Epilogue::Companions room;
    for (; block.k < size_.depth; block.k += blocking_.depth) {
      TileMatmul tile{.columns = columns_of(block),
                      .depth = depth_of(block),
                      .c_stride = c_stride,
                      .scale = p_.scale,
                      .pairs = p_.pairs};
      Upcoming next;
      const bool in_panels =
          reading_ != Reading::dots && reading_ != Reading::rows && reading_ != Reading::stream;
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
        const bool finishes = p_.epilogue != nullptr && block.k + tile.depth == size_.depth;
        if (reading_ == Reading::dots) {
          readers_.dots(tile, source_of(block));
        } else if (reading_ == Reading::rows) {
          readers_.rows(tile, source_of(block));
        } else if (reading_ == Reading::stream) {
          readers_.stream(tile, source_of(block));
        } else {
          // The band's last rows fetch the next block, and the others the rows that follow them.
          const int64_t lead = std::max<int64_t>(band_rows - kFetchingRows, 0);
          if (row + tile.rows > lead) {
            tile.upcoming =
                part_of(next, std::max(row, lead) - lead, row + tile.rows - lead, band_rows - lead);
          } else {
            tile.upcoming = memory_of(a.from(row + tile.rows, block.k), kStripRows, tile.depth);
          }
          if (finishes) tile.companions = p_.epilogue->companions(band + row, block.column, room);
          multiply(tile);
        }
        if (finishes) {
          p_.epilogue->run(band + row, block.column, tile.rows, tile.columns,
                           rectangle_at(tile.c, c_stride));
        }
      }
    }
  }

  const Matmul& p_;
  const Readers& readers_;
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

void run_matmul(Context& context, Matmul& p, const Readers& readers, std::span<char>& workspace) {
  const int64_t depth = p.a.shape[-1];
  p.a = p.a.broadcast_to(with_matrix(p.c.shape, p.c.shape[-2], depth));
  if (!p.packed) p.b = p.b.broadcast_to(with_matrix(p.c.shape, p.b.shape[-2], p.c.shape[-1]));
  join_batches(p);
  suit_few_columns(context, p);
  const int64_t rows = p.c.shape[-2];
  const int64_t columns = p.c.shape[-1];
  const MatmulSize size{p.c.numel() / (rows * columns), rows, columns, depth,
                        !p.packed && p.b.strides[-1] == 1};
  Run(context, p, size, readers, workspace).start(context);
}

}  // namespace ortbridge::kernels
