#include "kernels/index/top_floats.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

namespace ortbridge::kernels {

// The row is dealt into groups. Each of the wanted elements is at least the k-th best of the
// groups' own best, and so lies in one of a few groups.
bool find_top_floats(std::span<const float> row, bool largest, std::span<int64_t> places) {
  constexpr int64_t kBlock = 16, kMostGroups = 512;
  const int64_t wanted = std::ssize(places), length = std::ssize(row);
  const int64_t groups = (4 * wanted + kBlock - 1) / kBlock * kBlock;
  if (groups > std::min(kMostGroups, length)) return false;
  const float sign = largest ? 1 : -1;
  std::array<float, kMostGroups> best, ranked;
  std::fill_n(best.begin(), groups, -INFINITY);
  std::array<float, kBlock> nans{};
  const int64_t whole = length / groups * groups;
  for (int64_t first = 0; first < whole; first += groups) {
    for (int64_t block = 0; block < groups; block += kBlock) {
      for (int64_t i = 0; i < kBlock; ++i) {
        const float value = sign * row[first + block + i];
        best[block + i] = best[block + i] > value ? best[block + i] : value;
        nans[i] += value == value ? 0.0F : 1.0F;
      }
    }
  }
  if (std::ranges::any_of(nans, std::identity())) return false;
  std::copy_n(best.begin(), groups, ranked.begin());
  std::nth_element(ranked.begin(), ranked.begin() + wanted - 1, ranked.begin() + groups,
                   std::greater());
  const float bar = ranked[wanted - 1];

  std::array<int64_t, kMostGroups> found;
  int64_t count = 0;
  const auto scan = [&](int64_t first, int64_t step, int64_t end) {
    for (int64_t i = first; i < end && count < kMostGroups; i += step) {
      found[count] = i;
      count += sign * row[i] < bar ? 0 : 1;
    }
  };
  for (int64_t group = 0; group < groups; ++group) {
    if (best[group] >= bar) scan(group, groups, whole);
  }
  scan(whole, 1, length);
  const std::span candidates(found.data(), count);
  const auto value_at = [&](int64_t i) { return sign * row[i]; };
  const auto is_nan = [](float value) { return std::isnan(value); };
  if (count == kMostGroups || std::ranges::any_of(candidates, is_nan, value_at)) return false;
  std::ranges::sort(candidates, std::greater(), value_at);
  const auto deciding = candidates.first(std::min(count, wanted + 1));
  if (std::ranges::adjacent_find(deciding, {}, value_at) != deciding.end()) return false;
  std::copy_n(found.begin(), wanted, places.begin());
  return true;
}

}  // namespace ortbridge::kernels
