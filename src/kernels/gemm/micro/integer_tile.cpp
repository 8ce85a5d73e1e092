// Cuts an IntegerTile into register tiles, and lists the kernels for each processor.
#include "kernels/gemm/integer_tile.h"

#include <array>
#include <cstring>
#include <utility>

#include "kernels/gemm/micro/table.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm/micro/integer_tile.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/gemm/micro/dot_products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace dot_products;
using lanes::kLanes;
using lanes::Tag;
using lanes::Vector;
using Bytes = hn::Vec<ByteTag>;

// A turn is two steps of four products, which is what a byte of nibbles holds.
constexpr int kTurns = kGroupDepth / 8;

// With few rows, a tile is as wide as the registers allow, so that it reads memory in order.
template <class Dot>
constexpr int vectors_for(int rows) {
  return rows <= 2 ? std::min<int>(4, kGroupColumns / kLanes) : Dot::kVectors;
}

// An address to prefetch in each turn. It is an integer, as it may pass the end of an array.
struct Fetch {
  uintptr_t address;
  int64_t step;
};

HWY_INLINE Bytes nibble_bytes(Bytes table, Bytes packed, bool high) {
  const hn::RebindToUnsigned<ShortTag> d;
  if (high) packed = hn::BitCast(ByteTag(), hn::ShiftRight<4>(hn::BitCast(d, packed)));
  return hn::TableLookupBytes(table, hn::And(packed, hn::Set(ByteTag(), 0x0F)));
}

template <int Rows, int Vectors>
HWY_INLINE void store_sums(const IntegerTile& t, int64_t row, int64_t column, const float* sums) {
  const Vector scale = lanes::splat(t.scale);
  const Matrix addend = t.addend, residual = t.residual;
  const bool clamps = t.limits != nullptr;
  const Limits limits = clamps ? *t.limits : Limits();
  float* c = t.c + row * t.c_stride + column;
  const int64_t c_stride = t.c_stride, columns = t.columns - column;
  const auto store_rows = [&](bool whole) __attribute__((always_inline)) {
#pragma GCC unroll 1
    for (int64_t r = row; r < row + Rows; ++r, sums += Vectors * kLanes, c += c_stride) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < Vectors * kLanes; j += kLanes) {
        const int64_t count = whole ? kLanes : columns - j;
        if (count <= 0) break;
        const auto add = [&](Vector sum, const Matrix& more) __attribute__((always_inline)) {
          if (more.data == nullptr) return sum;
          return hn::Add(sum, lanes::load(more.data + r * more.row_stride + column + j, count));
        };
        Vector value = add(add(hn::Mul(lanes::load(sums + j), scale), addend), residual);
        if (clamps) value = lanes::clamp(value, limits.low, limits.high);
        lanes::store(value, c + j, count);
      }
    }
  };
  columns >= Vectors* kLanes ? store_rows(true) : store_rows(false);
}

template <class Dot, bool Nibbles, int Rows>
void multiply_registers(const IntegerTile& t, int64_t row, int64_t column, Fetch& next) {
  using Block = WeightBlock<Nibbles>;
  constexpr int kVectors = vectors_for<Dot>(Rows);
  // A lone tile has all of the next panel to fetch.
  constexpr int kLines = Rows <= 2 ? (Nibbles ? 3 : 5) : Rows < 5 ? 2 : 1;
  const IntTag d;
  // The sums of all groups stay in memory: there are no registers left for them.
  HWY_ALIGN float totals[Rows * kVectors * kLanes];
#pragma GCC unroll 12
  for (int i = 0; i < Rows * kVectors; ++i) hn::Store(hn::Zero(Tag()), Tag(), totals + i * kLanes);
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    __builtin_prefetch(t.c + (row + r) * t.c_stride + column, 1, 3);
    if (t.residual.data) __builtin_prefetch(t.residual.from(row + r, column).data, 0, 3);
  }
  const Bytes table = Nibbles ? hn::LoadDup128(ByteTag(), t.nibbles) : hn::Zero(ByteTag());
  int64_t gap = t.groups * sizeof(RowGroup);
  // x86 addresses reach base + gap and base + 2 * gap for free, so three rows share a pointer.
  const auto* first = reinterpret_cast<const char*>(t.a + row * t.groups);
  const char* a[2] = {first, Rows > 3 ? first + 3 * gap : nullptr};
  const auto word = [&]<class T>(int r, size_t offset, T value) __attribute__((always_inline)) {
    std::memcpy(&value, a[r / 3] + r % 3 * gap + offset, sizeof(value));
    return value;
  };
  const uint8_t* b = t.b + Block::place(0, column);
  const auto* scales = t.b + Block::kScales + column * sizeof(uint16_t);
  Fetch fetch = next;
  for (int64_t left = t.groups; left > 0; --left) {
    Ints sums[Rows][kVectors];
    HWY_ALIGN int32_t first_half[Rows * kVectors * kLanes];
    int32_t* earlier = first_half;
#pragma GCC unroll 16
    for (int step = 0; step < 2 * kTurns; ++step) {
      if (step == 0 || (Dot::kHalves && step == kTurns)) {
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) {
          const size_t place = offsetof(RowGroup, starts) + step / kTurns * sizeof(int32_t);
          const Ints start = Dot::start(word(r, place, int32_t{}));
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            if (step > 0)
              hn::Store(Dot::total(sums[r][v]), d, earlier + (r * kVectors + v) * kLanes);
            sums[r][v] = start;
          }
        }
      }
      // Hides where the pointers came from, or the compiler keeps one for each row and step.
      asm volatile("" : "+r"(gap), "+r"(a[0]), "+r"(a[1]), "+r"(b), "+r"(fetch.address));
      if (step % 2 == 0) {
#pragma GCC unroll 5
        for (int line = 0; line < kLines; ++line) {
          // NOLINTNEXTLINE(performance-no-int-to-ptr)
          __builtin_prefetch(reinterpret_cast<const void*>(fetch.address + 64 * line), 0, 2);
        }
        fetch.address += fetch.step;
      }
      const auto weights_of = [&](int later, int v) __attribute__((always_inline)) {
        const int at = step + later;
        const Bytes bytes = hn::LoadU(ByteTag(), b + Block::place(4 * at, v * kLanes));
        return Dot::weights(
            hn::BitCast(d, Nibbles ? nibble_bytes(table, bytes, at % 2 == 1) : bytes));
      };
      if constexpr (Dot::kSquares) {
        if (step % 2 == 0) {
          Dot::add_turn(sums, weights_of, [&](int r) __attribute__((always_inline)) {
            return word(r, 4 * step, int64_t{});
          });
        }
      } else {
        decltype(Dot::weights(Ints())) weights[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) weights[v] = weights_of(0, v);
#pragma GCC unroll 6
        for (int r = 0; r < Rows; ++r) {
          const auto factors = Dot::activations(word(r, 4 * step, int32_t{}));
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) sums[r][v] = Dot::add(sums[r][v], weights[v], factors);
        }
      }
    }
    float* total = totals;
    asm volatile("" : "+r"(total), "+r"(earlier), "+r"(scales) : : "memory");
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const hn::Repartition<uint8_t, lanes::Halves> as_bytes;
      const Vector weight_scale =
          lanes::widen(hn::BitCast(lanes::Halves(), hn::LoadU(as_bytes, scales + 2 * v * kLanes)));
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const int place = (r * kVectors + v) * kLanes;
        Ints whole = Dot::total(sums[r][v]);
        if constexpr (Dot::kSquares) {
          whole = Dot::row_of(sums, r, v, word(r, offsetof(RowGroup, starts), int32_t{}));
        }
        if constexpr (Dot::kHalves) whole = hn::Add(whole, hn::Load(d, earlier + place));
        float* at = total + place;
        const Vector sum = hn::Mul(hn::ConvertTo(Tag(), whole), weight_scale);
        const Vector row_scale = lanes::splat(word(r, offsetof(RowGroup, scale), float{}));
        hn::Store(hn::MulAdd(sum, row_scale, hn::Load(Tag(), at)), Tag(), at);
      }
    }
    a[0] += sizeof(RowGroup);
    if constexpr (Rows > 3) a[1] += sizeof(RowGroup);
    b += Block::kBytes;
    scales += Block::kBytes;
  }
  next = fetch;
  store_sums<Rows, kVectors>(t, row, column, totals);
}

template <class Dot, bool Nibbles, int Rows>
constexpr auto kernel_for() {
  if constexpr (Dot::kSquares && Rows % 2 == 1) {
    return &multiply_registers<typename Dot::Odd, Nibbles, Rows>;
  } else {
    return &multiply_registers<Dot, Nibbles, Rows>;
  }
}

template <class Dot, bool Nibbles, size_t... I>
void multiply_by_rows(const IntegerTile& t, std::index_sequence<I...>) {
  static constexpr std::array kKernels{kernel_for<Dot, Nibbles, I + 1>()...};
  // The tiles share the rows evenly: a thin one cannot keep the units busy.
  const int64_t tiles = ceil_div(t.rows, kKernels.size());
  const int64_t fewest = t.rows / tiles, taller = t.rows % tiles;
  const int64_t across = ceil_div(t.columns, vectors_for<Dot>(fewest) * kLanes);
  Fetch fetch{reinterpret_cast<uintptr_t>(t.upcoming.empty() ? t.b : t.upcoming.data()),
              ceil_div(t.upcoming.size(), tiles * across * t.groups * kTurns)};
  for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
    const int64_t rows = fewest + (tile < taller ? 1 : 0);
    for (int64_t column = 0; column < t.columns; column += vectors_for<Dot>(rows) * kLanes)
      kKernels[rows - 1](t, row, column, fetch);
    row += rows;
  }
}

template <class Dot>
void multiply_tiles(const IntegerTile& t) {
  // The table and the mask take registers.
  t.nibbles ? multiply_by_rows<Dot, true>(t, std::make_index_sequence<4>())
            : multiply_by_rows<Dot, false>(t, std::make_index_sequence<Dot::kRows>());
}

void unpack_blocks(const uint8_t* from, int64_t groups, const uint8_t* nibbles, uint8_t* to) {
  using Narrow = WeightBlock<true>;
  const ByteTag d;
  const Bytes table = hn::LoadDup128(d, nibbles);
  for (; groups > 0; --groups) {
    for (int turn = 0; turn < 2 * kTurns; ++turn) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < Narrow::kStepBytes; i += 4 * kLanes) {
        const Bytes packed = hn::LoadU(d, from + i);
        hn::StoreU(nibble_bytes(table, packed, false), d, to + i);
        hn::StoreU(nibble_bytes(table, packed, true), d, to + Narrow::kStepBytes + i);
      }
      from += Narrow::kStepBytes;
      to += 2 * Narrow::kStepBytes;
    }
    constexpr size_t kScaleBytes = Narrow::kBytes - Narrow::kScales;
    std::memcpy(to, from, kScaleBytes);
    from += kScaleBytes;
    to += kScaleBytes;
  }
}

}  // namespace
}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {
namespace {

struct Row {
  Needs needs;
  IntegerKernel kernel;
};

namespace baseline = HWY_STATIC_NAMESPACE;

constexpr Row kIntegerKernels[] = {
#ifdef __x86_64__
    {{Simd::avx512, Extension::avx512_vnni}, {false, N_AVX3::multiply_tiles<N_AVX3::Vnni>}},
    {{Simd::avx512}, {true, N_AVX3::multiply_tiles<N_AVX3::ShortSums>}},
    {{Simd::avx512}, {false, N_AVX3::multiply_tiles<N_AVX3::Widened>}},
    {{Simd::avx2, Extension::avx_vnni}, {false, N_AVX2::multiply_tiles<N_AVX2::Vnni>}},
    {{Simd::avx2}, {true, N_AVX2::multiply_tiles<N_AVX2::ShortSums>}},
    {{Simd::avx2}, {false, N_AVX2::multiply_tiles<N_AVX2::Widened>}},
#elif defined(__aarch64__)
    {{Simd::baseline, Extension::arm_int8_matrices},
     {false, baseline::multiply_tiles<baseline::ArmSquares>}},
    {{Simd::baseline, Extension::arm_dot_product},
     {false, baseline::multiply_tiles<baseline::ArmDot>}},
#endif
    {{Simd::baseline}, {false, baseline::multiply_tiles<baseline::Widened>}},
};

}  // namespace

const IntegerKernel& integer_kernel(bool bounded) {
  const auto suits = [&](const Row& row) { return bounded || !row.kernel.short_sums; };
  return first_row(kIntegerKernels, suits)->kernel;
}

void unpack_nibbles(const uint8_t* blocks, int64_t groups, const uint8_t* nibbles,
                    uint8_t* target) {
  ORTBRIDGE_DISPATCH(unpack_blocks)(blocks, groups, nibbles, target);
}

}  // namespace ortbridge::kernels
#endif
