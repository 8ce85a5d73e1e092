// Sort (x) -> values, indices and TopK (x, k) -> values, indices, along the last axis of any dtype.
//
// NaN counts as the largest number. Sort's `stable` and TopK's `sorted` may be 0.
#include <bit>
#include <numeric>

#include "kernels/core/rows.h"
#include "kernels/core/wide.h"
#include "kernels/index/addressing.h"
#include "kernels/index/top_floats.h"

namespace ortbridge::kernels {
namespace {

struct Entry {
  int64_t key, index;
};

constexpr auto before = [](const Entry& a, const Entry& b) { return a.key < b.key; };

// Integers that are ordered as the values are.
int64_t key_of(int64_t value) { return value; }
int64_t key_of(double value) {
  if (is_nan(value)) return INT64_MAX;
  const int64_t magnitude = std::bit_cast<int64_t>(value) & INT64_MAX;
  return value < 0 ? -magnitude : magnitude;
}

// A stable sort by one byte at a time, which passes over the bytes that all keys share.
void radix_sort(std::span<Entry> entries, Entry* spare) {
  uint64_t differing = 0;
  for (const Entry& entry : entries) differing |= entry.key ^ entries[0].key;
  std::span<Entry> from = entries, to(spare, entries.size());
  for (int shift = 0; shift < 64; shift += 8) {
    if ((differing >> shift & 255) == 0) continue;
    const auto digit = [shift](const Entry& entry) {
      return static_cast<uint64_t>(entry.key ^ INT64_MIN) >> shift & 255;
    };
    std::array<int64_t, 256> places{};
    for (const Entry& entry : from) ++places[digit(entry)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), int64_t{0});
    for (const Entry& entry : from) to[places[digit(entry)]++] = entry;
    std::swap(from, to);
  }
  if (from.data() == spare) std::ranges::copy(from, entries.begin());
}

// A few among many are found with a heap, as in PyTorch.
bool are_few(int64_t count, int64_t length) { return count * 64 <= length; }

class Ordering : public Kernel {
 public:
  explicit Ordering(const AttributeReader& attributes)
      : descending_(attributes.integer("descending").value_or(0)) {}

 protected:
  // Moves the `count` entries that come first, in a row of `length`, to the front. As many entries
  // again, after these, are free to use.
  virtual void arrange(std::span<Entry> entries, int64_t count, int64_t length) const = 0;

  void take_first(Context& context, const Tensor& x, int64_t count) const {
    const Tensor values = context.output(0, x.dtype, with_last(x.shape, count));
    auto* indices = context.output(1, DType::int64, values.shape).as<int64_t>();
    if (values.numel() == 0) return;
    const int64_t length = x.shape[-1], step = x.strides[-1];
    auto* space = context.scratch<Entry>(Dims{context.workers(), 2, length}.product());
    const Walk starts = row_starts(x);
    const bool has_float_rows = x.dtype == DType::float32 && step == 1 && are_few(count, length);
    constexpr int64_t kCostOfComparing = 16;
    context.parallel_ranges(
        starts.count(), kCostOfComparing * length, [&](int64_t begin, int64_t end, int worker) {
          Entry* entries = space + worker * 2 * length;
          for (int64_t row = begin; row < end; ++row) {
            const int64_t start = starts.at(row)[0];
            const std::span places(indices + row * count, count);
            if (!has_float_rows ||
                !find_top_floats({x.as<float>() + start, size_t(length)}, descending_, places)) {
              arrange(read_candidates(x, start, count, entries), count, length);
              for (int64_t i = 0; i < count; ++i) places[i] = entries[i].index;
            }
            with_bits_of(x.dtype, [&]<class T>(T) {
              for (int64_t i = 0; i < count; ++i) {
                values.as<T>()[row * count + i] = x.as<T>()[start + places[i] * step];
              }
            });
          }
        });
  }

 private:
  // The entries of a row, in its order. If few are wanted, it leaves out most of those that
  // `wanted` earlier ones beat or equal: a heap would pass over them.
  std::span<Entry> read_candidates(const Tensor& x, int64_t start, int64_t wanted,
                                   Entry* entries) const {
    const int64_t length = x.shape[-1];
    Entry* end = entries;
    with_wide_type(x.dtype, [&]<class Wide>(Wide) {
      constexpr int64_t kTile = 256;
      Wide tile[kTile];
      std::optional<Wide> bar;
      int64_t next_bar = are_few(wanted, length) ? wanted : length + 1;
      for (int64_t first = 0; first < length; first += kTile) {
        const int64_t count = std::min(kTile, length - first);
        widen(x, start + first * x.strides[-1], x.strides[-1], count, tile);
        for (int64_t i = 0; i < count; ++i) {
          if (bar) i = next_past(tile, i, count, *bar);
          if (i < count) *end++ = {descending_ ? ~key_of(tile[i]) : key_of(tile[i]), first + i};
        }
        if (end - entries < next_bar) continue;
        next_bar = 2 * (end - entries);
        Entry* copy = entries + length;
        std::nth_element(copy, copy + wanted - 1, std::copy(entries, end, copy), before);
        widen(x, start + copy[wanted - 1].index * x.strides[-1], 0, 1, &bar.emplace());
      }
    });
    return {entries, end};
  }

  // A NaN on either side is past the bar.
  template <class Wide>
  int64_t next_past(const Wide* tile, int64_t i, int64_t count, Wide bar) const {
    if (descending_) {
      while (i < count && tile[i] <= bar) ++i;
    } else {
      while (i < count && tile[i] >= bar) ++i;
    }
    return i;
  }

  bool descending_;
};

class Sort : public Ordering {
 public:
  explicit Sort(const AttributeReader& attributes)
      : Ordering(attributes), stable_(attributes.integer("stable").value_or(1)) {}

  void run(Context& context) const override {
    const Tensor& x = input_with_rows(context, 0);
    take_first(context, x, x.shape[-1]);
  }

 private:
  void arrange(std::span<Entry> entries, int64_t /*count*/, int64_t /*length*/) const override {
    // As in TopK, the same algorithm as PyTorch's gives its order among equal values.
    if (!stable_) return std::sort(entries.begin(), entries.end(), before);
    constexpr size_t kWorthCounting = 64;
    if (entries.size() >= kWorthCounting)
      return radix_sort(entries, entries.data() + entries.size());
    std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
      return a.key < b.key || (a.key == b.key && a.index < b.index);
    });
  }

  bool stable_;
};

class TopK : public Ordering {
 public:
  explicit TopK(const AttributeReader& attributes)
      : Ordering(attributes), sorted_(attributes.integer("sorted").value_or(1)) {}

  void run(Context& context) const override {
    const Tensor& x = input_with_rows(context, 0);
    const int64_t k = *context.input(1, DType::int64, 0).as<int64_t>();
    require(k >= 0 && k <= x.shape[-1], "k must be in [0, ", x.shape[-1], "], not ", k);
    take_first(context, x, k);
  }

 private:
  // PyTorch promises no order among equal values. Choosing the algorithm as it does gives its order
  // all the same, so that a router with tied scores picks the same experts.
  void arrange(std::span<Entry> entries, int64_t count, int64_t length) const override {
    const auto last = entries.begin() + count - 1;
    if (are_few(count, length)) {
      std::partial_sort(entries.begin(), last + 1, entries.end(), before);
    } else {
      std::nth_element(entries.begin(), last, entries.end(), before);
      if (sorted_) std::sort(entries.begin(), last, before);
    }
  }

  bool sorted_;
};

const Register<Sort> kSort("Sort");
const Register<TopK> kTopK("TopK");

}  // namespace
}  // namespace ortbridge::kernels
