#include "kernels/core/loop_nest.h"

#include <algorithm>
#include <bit>

namespace ortbridge::kernels {

LoopNest::LoopNest(const Dims& shape) : rank_(shape.size()), shape_(shape) {
  for (int d = 0; d < rank_; ++d) axes_[d].size = shape[d];
}

void LoopNest::add(const Tensor& operand) {
  require(count_ < kMostOperands, "at most ", kMostOperands, " operands can be walked together");
  const int added = rank_ - operand.rank();
  bool fits = added >= 0;
  for (int d = 0; fits && d < rank_; ++d) {
    const int64_t size = d < added ? 1 : operand.shape[d - added];
    fits = size == 1 || size == axes_[d].size;
    axes_[d].strides[count_] = size == 1 ? 0 : operand.strides[d - added];
  }
  require(fits, "shape ", operand.shape, " does not broadcast to ", shape_);
  data_[count_++] = operand.data;
}

bool LoopNest::continues(const Axis& outer, const Axis& inner) const {
  for (int i = 0; i < count_; ++i) {
    if (outer.strides[i] != inner.strides[i] * inner.size) return false;
  }
  return true;
}

// Lists at least two axes, the fastest first.
int LoopNest::merge_axes(Axis** order) {
  int rank = 0;
  for (int d = rank_ - 1; d >= 0; --d) {
    if (axes_[d].size == 1) continue;
    if (rank > 0 && continues(axes_[d], *order[rank - 1])) {
      order[rank - 1]->size *= axes_[d].size;
    } else {
      order[rank++] = &axes_[d];
    }
  }
  for (; rank < 2; ++rank) {
    order[rank] = &axes_[kMaxRank + rank];
    order[rank]->size = 1;
    std::fill_n(order[rank]->strides, count_, rank == 0 ? 1 : 0);
  }
  return rank;
}

// The axis along which a transposed operand is dense, or else the fastest one that gives a
// rectangle worth the cost of a call.
int LoopNest::choose_rows(Axis* const* order, int rank) const {
  constexpr int64_t kEnough = 512;
  constexpr int64_t kLeastTransposed = 8;
  for (int i = 0; i < count_; ++i) {
    for (int d = 1; d < rank && order[0]->strides[i] > 1; ++d) {
      if (order[d]->strides[i] == 1 && order[d]->size >= kLeastTransposed) return d;
    }
  }
  int best = 1;
  for (int d = 2; d < rank && order[0]->size * order[best]->size < kEnough; ++d) {
    if (order[d]->size > order[best]->size) best = d;
  }
  return best;
}

void LoopNest::run(Context& context, int64_t cost, const Body& body) {
  constexpr int64_t kBlock = 8192;
  constexpr int64_t kTransposedSide = 64;
  const int64_t elements = shape_.product();
  if (elements == 0) return;
  Axis* order[kMaxRank + 2];
  const int rank = merge_axes(order);
  std::swap(order[1], order[choose_rows(order, rank)]);
  // As where pixels are shuffled into channels. The short axis then makes an outer loop.
  constexpr int64_t kShort = 8, kSmall = 256;
  if (rank > 2 && order[0]->size < kShort && order[1]->size >= kShort &&
      order[0]->size * order[1]->size < kSmall && elements > kBlock) {
    std::swap(order[0], order[1]);
    std::swap(order[1], order[choose_rows(order, rank)]);
  }
  const Axis& columns = *order[0];
  const Axis& rows = *order[1];

  bool transposed = false;
  for (int i = 0; i < count_; ++i) transposed |= columns.strides[i] > 1 && rows.strides[i] == 1;
  const int64_t least_rows = transposed ? std::min(rows.size, kTransposedSide) : 1;
  const int64_t width = std::min(columns.size, kBlock / least_rows);
  // Kernels take rows in groups of a power of two.
  const int64_t height = std::min<int64_t>(rows.size, std::bit_floor<uint64_t>(kBlock / width));
  const int64_t across = (columns.size + width - 1) / width;
  const int64_t down = (rows.size + height - 1) / height;
  const int64_t blocks = elements / (rows.size * columns.size) * across * down;

  const auto walk = [&](int64_t begin, int64_t end, int) {
    Rectangle windows[kMostOperands];
    for (int64_t block = begin; block < end; ++block) {
      const int64_t column = block % across * width;
      const int64_t row = block / across % down * height;
      for (int i = 0; i < count_; ++i) {
        windows[i] = rectangle_at(data_[i], rows.strides[i], columns.strides[i]).from(row, column);
      }
      int64_t rest = block / across / down;
      for (int d = 2; rest != 0; rest /= order[d++]->size) {
        const int64_t position = rest % order[d]->size;
        for (int i = 0; i < count_; ++i) windows[i].offset += position * order[d]->strides[i];
      }
      body(std::min(height, rows.size - row), std::min(width, columns.size - column),
           std::span(windows, count_));
    }
  };
  if (elements <= kBlock) return walk(0, blocks, 0);
  context.parallel_ranges(blocks, height * width * cost, std::cref(walk));
}

}  // namespace ortbridge::kernels
