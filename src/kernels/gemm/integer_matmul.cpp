#include "kernels/gemm/integer_matmul.h"

#include "kernels/core/caches.h"
#include "kernels/gemm/blocking.h"
#include "kernels/gemm/shares.h"

namespace ortbridge::kernels {
namespace {

// A band of rows stays in the L2 cache while the panels pass over it. A task is one band and one
// block of columns.
class Run {
 public:
  Run(Context& context, const IntegerMatmul& product)
      : p_(product),
        whole_(product.whole),
        // Four multiplications take as long as one in float32, and a weight from memory as long as
        // many.
        team_(team_for(context, static_cast<double>(whole_.groups) * kGroupDepth * whole_.columns *
                                    std::max<int64_t>(whole_.rows, 16) / 4)),
        panel_bytes_(whole_.groups *
                     (whole_.nibbles ? WeightBlock<true>::kBytes : WeightBlock<false>::kBytes)),
        band_rows_(choose_band_rows()),
        bands_(ceil_div(whole_.rows, band_rows_)),
        block_columns_(choose_block_columns()),
        blocks_(ceil_div(whole_.columns, block_columns_)),
        unpacks_(whole_.nibbles != nullptr && band_rows_ > kNibbleRows) {
    rows_at_ = sizeof(Holding);
    sums_at_ = rows_at_ + round_up(band_rows_ * whole_.groups * sizeof(RowGroup), 64);
    panel_at_ = sums_at_ + (p_.finish ? band_rows_ * block_columns_ * sizeof(float) : 0);
    member_bytes_ = panel_at_ + (unpacks_ ? whole_.groups * WeightBlock<false>::kBytes : 0);
    scratch_ = context.scratch<char>(Dims{team_, member_bytes_}.product());
    for (int member = 0; member < team_; ++member) new (at<Holding>(member, 0)) Holding;
  }

  void start(Context& context) const {
    if (whole_.rows <= kMostWaitingRows) {
      context.will_stream(whole_.b, ceil_div(whole_.columns, kGroupColumns) * panel_bytes_);
    }
    run_in_shares(context, team_, bands_ * blocks_,
                  [this](int64_t task, int member) { run_task(task, member); });
  }

 private:
  // Heads a member's scratch memory, and says which band it has at hand.
  struct alignas(64) Holding {
    int64_t row = -1;
    const RowGroup* rows = nullptr;
  };

  template <class T>
  T* at(int member, int64_t offset) const {
    return reinterpret_cast<T*>(scratch_ + member * member_bytes_ + offset);
  }

  int64_t choose_band_rows() const {
    // Each band reads all the weights, which fewer rows than this do not repay.
    constexpr int64_t kFewest = 36, kMost = 96;
    const int64_t fitting = std::clamp<int64_t>(
        level_2_bytes() * 3 / 8 / (whole_.groups * sizeof(RowGroup)), kFewest, kMost);
    int64_t bands = ceil_div(whole_.rows, fitting);
    // Threads that share a band each quantize it.
    if (whole_.rows / round_up(bands, team_) >= kFewest / 2 + kTileRows)
      bands = round_up(bands, team_);
    return std::min(whole_.rows, round_up(ceil_div(whole_.rows, bands), kTileRows));
  }

  int64_t choose_block_columns() const {
    // The sums of a block stay in the cache for `finish`.
    const int64_t most = std::max<int64_t>(12288 / band_rows_, kGroupDepth);
    const int64_t blocks = std::max(ceil_div(whole_.columns, std::min<int64_t>(most, 1024)),
                                    team_ == 1 ? 1 : ceil_div(6 * team_, bands_));
    return round_up(ceil_div(whole_.columns, blocks), kGroupDepth);
  }

  void run_task(int64_t task, int member) const {
    const int64_t row = task / blocks_ * band_rows_, first = task % blocks_ * block_columns_;
    const int64_t end = std::min(first + block_columns_, whole_.columns);
    IntegerTile tile = whole_;
    tile.rows = std::min(band_rows_, whole_.rows - row);
    Holding& held = *at<Holding>(member, 0);
    if (held.row != row) held = {row, p_.rows(row, tile.rows, at<RowGroup>(member, rows_at_))};
    tile.a = held.rows;
    float* sums =
        p_.finish ? at<float>(member, sums_at_) : whole_.c + row * whole_.c_stride + first;
    if (p_.finish) tile.c_stride = block_columns_;
    for (int64_t column = first; column < end; column += kGroupColumns) {
      tile.columns = std::min(kGroupColumns, end - column);
      tile.b = whole_.b + column / kGroupColumns * panel_bytes_;
      tile.c = sums + (column - first);
      if (whole_.addend.data) tile.addend = whole_.addend.from(row, column);
      if (whole_.residual.data) tile.residual = whole_.residual.from(row, column);
      const bool is_last = column + kGroupColumns >= whole_.columns;
      tile.upcoming = std::span(is_last ? whole_.b : tile.b + panel_bytes_,
                                is_last && bands_ == 1 ? 0 : panel_bytes_);
      if (unpacks_) {
        unpack_nibbles(tile.b, tile.groups, whole_.nibbles, at<uint8_t>(member, panel_at_));
        tile.b = at<uint8_t>(member, panel_at_);
        tile.nibbles = nullptr;
      }
      p_.kernel->multiply(tile);
    }
    if (p_.finish) p_.finish({row, first, tile.rows, end - first, sums, tile.c_stride});
  }

  const IntegerMatmul& p_;
  const IntegerTile& whole_;
  int team_;
  int64_t panel_bytes_;
  int64_t band_rows_;
  int64_t bands_;
  int64_t block_columns_;
  int64_t blocks_;
  bool unpacks_;
  // Offsets in a member's scratch memory.
  int64_t rows_at_ = 0;
  int64_t sums_at_ = 0;
  int64_t panel_at_ = 0;
  int64_t member_bytes_ = 0;
  char* scratch_ = nullptr;
};

}  // namespace

void run_integer_matmul(Context& context, const IntegerMatmul& product) {
  Run(context, product).start(context);
}

}  // namespace ortbridge::kernels
