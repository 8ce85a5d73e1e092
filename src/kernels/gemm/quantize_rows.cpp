#include "kernels/gemm/quantize_rows.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/core/simd.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/quantize_rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace lanes;
using IntTag = hn::RebindToSigned<Tag>;
using Quad = hn::Full128<float>;

constexpr int kVectors = kGroupDepth / kLanes;
using Group = Vector[kVectors];

template <class Sign>
constexpr std::array<float, kGroupDepth> signs(float size, Sign is_negative) {
  std::array<float, kGroupDepth> all{};
  for (int i = 0; i < kGroupDepth; ++i) all[i] = is_negative(i) ? -size : size;
  return all;
}

// Stored weights depend on these bits. An eighth makes the rotation keep lengths.
alignas(64) constexpr auto kSigns = signs(0.125F,
                                          [](int i) { return (0x9E3779B97F4A7C15 >> i & 1) != 0; });
template <int Distance>
alignas(64) constexpr auto kUpper = signs(1, [](int i) { return (i & Distance) != 0; });

// One stage of the Walsh-Hadamard transform: elements this far apart become their sum and
// difference.
template <int Distance>
HWY_INLINE void butterflies(Group& x) {
  const Tag d;
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) {
    if constexpr (Distance >= kLanes) {
      constexpr int kApart = Distance / kLanes;
      if ((i & kApart) != 0) continue;
      const Vector sum = hn::Add(x[i], x[i | kApart]);
      x[i | kApart] = hn::Sub(x[i], x[i | kApart]);
      x[i] = sum;
    } else {
      const auto swapped = [&]<class V>(V v) __attribute__((always_inline)) {
        if constexpr (Distance == 1) return hn::Reverse2(d, v);
        if constexpr (Distance == 2) return hn::Shuffle1032(v);
        if constexpr (Distance == 4) return hn::SwapAdjacentBlocks(v);
        if constexpr (Distance == 8) return hn::ConcatLowerUpper(d, v, v);
      };
      x[i] = hn::MulAdd(x[i], load(kUpper<Distance>.data()), swapped(x[i]));
    }
  }
}

HWY_INLINE void all_but_last_stage(Group& x) {
  butterflies<32>(x);
  butterflies<16>(x);
  butterflies<8>(x);
  butterflies<4>(x);
  butterflies<2>(x);
}

HWY_INLINE void load_group(const float* from, Group& x) {
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) x[i] = load(from + i * kLanes);
}

HWY_INLINE void apply_signs(Group& x) {
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) x[i] = hn::Mul(x[i], load(kSigns.data() + i * kLanes));
}

// Merges the lanes whose places are equal modulo 4.
template <class D, class Merge>
HWY_INLINE auto to_quad(D, hn::Vec<D> v, Merge merge) {
  if constexpr (hn::MaxLanes(D()) == 4) {
    return v;
  } else {
    const hn::Half<D> half;
    return to_quad(half, merge(hn::LowerHalf(half, v), hn::UpperHalf(half, v)), merge);
  }
}

constexpr auto kAdd = [](auto a, auto b) __attribute__((always_inline)) { return hn::Add(a, b); };
constexpr auto kMax = [](auto a, auto b) __attribute__((always_inline)) { return hn::Max(a, b); };

HWY_INLINE float peak_of(const Group& x) {
  Vector peaks[2] = {hn::Abs(x[0]), hn::Abs(x[1])};
#pragma GCC unroll 16
  for (int i = 2; i < kVectors; ++i) peaks[i % 2] = hn::Max(peaks[i % 2], hn::Abs(x[i]));
  return hn::ReduceMax(Quad(), to_quad(Tag(), hn::Max(peaks[0], peaks[1]), kMax));
}

// The square of the largest norm of a run.
HWY_INLINE float energy_of(const Group& x) {
  Vector halves[2];
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) {
    Vector& sum = halves[2 * i / kVectors];
    sum = 2 * i % kVectors == 0 ? hn::Mul(x[i], x[i]) : hn::MulAdd(x[i], x[i], sum);
  }
  const Vector runs = hn::Add(hn::OddEven(halves[0], halves[1]),
                              hn::Reverse2(Tag(), hn::OddEven(halves[1], halves[0])));
  return hn::ReduceMax(Quad(), to_quad(Tag(), runs, kAdd));
}

// Rotates a group into `rotated`, and gives its scale.
template <bool ShortSums>
HWY_INLINE float measure(const float* from, const float* mean, float* rotated) {
  Group x;
  load_group(from, x);
  if (mean != nullptr) {
#pragma GCC unroll 16
    for (int i = 0; i < kVectors; ++i) x[i] = hn::Sub(x[i], load(mean + i * kLanes));
  }
  apply_signs(x);
  all_but_last_stage(x);
  // The last stage makes u + v and u - v, so this bounds both, and their sum.
  float peak = ShortSums ? 2 * peak_of(x) : 0;
  butterflies<1>(x);
  if constexpr (!ShortSums) peak = peak_of(x);
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) hn::Store(x[i], Tag(), rotated + i * kLanes);
  float scale = peak * (1 / 126.9F);
  if constexpr (ShortSums) {
    // Rounding adds at most a half to each of 16 levels.
    constexpr float kNorm = kMostRowNorm - 2.1F;
    const bool has_squares = peak > 1e-15F && peak < 1e15F;
    scale =
        std::max(scale, has_squares ? std::sqrt(energy_of(x)) * (1 / kNorm) : peak * (4 / kNorm));
  }
  // The rotation has carried a NaN or an infinity to every lane.
  return std::max(scale, 1e-37F) + hn::GetLane(x[0]) * 0;
}

// Four vectors of levels as bytes, in order.
HWY_INLINE void store_bytes(const hn::Vec<IntTag>* levels, int8_t* to) {
  const hn::Repartition<int16_t, Tag> shorts;
  const hn::Repartition<int8_t, Tag> bytes;
#if HWY_ARCH_X86
  // x86 packs each 16 bytes by themselves, so one permutation at the end does for all three steps.
  alignas(64) static constexpr auto kOrder = [] {
    std::array<int32_t, kLanes> order{};
    for (int i = 0; i < kLanes; ++i) order[i] = i % (kLanes / 4) * 4 + i / (kLanes / 4);
    return order;
  }();
  const auto packed =
      hn::ReorderDemote2To(bytes, hn::ReorderDemote2To(shorts, levels[0], levels[1]),
                           hn::ReorderDemote2To(shorts, levels[2], levels[3]));
  const auto words = hn::TableLookupLanes(hn::BitCast(IntTag(), packed),
                                          hn::SetTableIndices(IntTag(), kOrder.data()));
  hn::StoreU(hn::BitCast(bytes, words), bytes, to);
#else
  hn::StoreU(hn::OrderedDemote2To(bytes, hn::OrderedDemote2To(shorts, levels[0], levels[1]),
                                  hn::OrderedDemote2To(shorts, levels[2], levels[3])),
             bytes, to);
#endif
}

template <bool ShortSums>
HWY_INLINE void round_group(const float* rotated, RowGroup& group) {
  const Vector inverse = splat(1 / group.scale);
  // Adding 1.5 * 2^23 rounds, and leaves the integer in the low bits.
  const Vector shift = splat(12582912);
  hn::Vec<IntTag> levels[kVectors], halves[2];
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) {
    const Vector shifted = hn::MulAdd(hn::Load(Tag(), rotated + i * kLanes), inverse, shift);
    levels[i] = hn::Sub(hn::BitCast(IntTag(), shifted), hn::BitCast(IntTag(), shift));
    auto& sum = halves[2 * i / kVectors];
    sum = 2 * i % kVectors == 0 ? levels[i] : hn::Add(sum, levels[i]);
  }
#pragma GCC unroll 4
  for (int i = 0; i < kVectors; i += 4) store_bytes(levels + i, group.levels + i * kLanes);

  const hn::RebindToSigned<Quad> q;
  static_assert(kLevelOffset == 1 << 7);
  if constexpr (ShortSums) {
    const auto runs = hn::Add(hn::OddEven(halves[1], halves[0]),
                              hn::Reverse2(IntTag(), hn::OddEven(halves[0], halves[1])));
    // The halves alternate in these four. Each word of the result takes the two of one half.
    const auto starts = hn::Neg(hn::ShiftLeft<7>(to_quad(IntTag(), runs, kAdd)));
    const auto words =
        hn::Or(hn::And(starts, hn::Set(q, 0xFFFF)), hn::ShiftLeft<16>(hn::Shuffle1032(starts)));
    hn::StoreU(hn::LowerHalf(words), hn::Half<decltype(q)>(), group.starts);
  } else {
    const auto quad = to_quad(IntTag(), hn::Add(halves[0], halves[1]), kAdd);
    group.starts[0] = hn::GetLane(hn::Neg(hn::ShiftLeft<7>(hn::SumOfLanes(q, quad))));
    group.starts[1] = 0;
  }
}

// A scale takes long to work out, so those of several groups are under way at once.
template <bool ShortSums>
void quantize(const Matrix& source, int64_t rows, int64_t depth, RowGroup* target, int64_t stride,
              const float* mean) {
  constexpr int kBatch = 16;
  HWY_ALIGN float rotated[kBatch][kGroupDepth];
  RowGroup* pending[kBatch];
  int count = 0;
  const auto flush = [&] {
    for (int i = 0; i < count; ++i) round_group<ShortSums>(rotated[i], *pending[i]);
    count = 0;
  };
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t k = 0; k < depth; k += kGroupDepth) {
      const float* from = source.data + row * source.row_stride + k;
      if (depth - k < kGroupDepth) {
        std::fill(std::copy_n(from, depth - k, rotated[count]), std::end(rotated[count]), 0.0F);
        from = rotated[count];
      }
      pending[count] = target + row * stride + k / kGroupDepth;
      pending[count]->scale = measure<ShortSums>(from, mean ? mean + k : nullptr, rotated[count]);
      if (++count == kBatch) flush();
    }
  }
  flush();
}

template <bool Back>
void rotate_group(float* group) {
  Group x;
  load_group(group, x);
  if constexpr (!Back) apply_signs(x);
  all_but_last_stage(x);
  butterflies<1>(x);
  if constexpr (Back) apply_signs(x);
#pragma GCC unroll 16
  for (int i = 0; i < kVectors; ++i) store(x[i], group + i * kLanes);
}

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void rotate(float* group) { ORTBRIDGE_DISPATCH(rotate_group<false>)(group); }
void rotate_back(float* group) { ORTBRIDGE_DISPATCH(rotate_group<true>)(group); }

void quantize_rows(const Matrix& source, int64_t rows, int64_t depth, const IntegerKernel& reader,
                   RowGroup* target, int64_t target_stride, const float* mean) {
  const auto run =
      reader.short_sums ? ORTBRIDGE_DISPATCH(quantize<true>) : ORTBRIDGE_DISPATCH(quantize<false>);
  run(source, rows, depth, target, target_stride, mean);
}

void dequantize(const RowGroup& group, float* target) {
  for (int k = 0; k < kGroupDepth; ++k) target[k] = group.levels[k] * group.scale;
  rotate_back(target);
}

}  // namespace ortbridge::kernels
#endif
