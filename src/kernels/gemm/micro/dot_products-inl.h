// The ways in which processors multiply bytes. Each lane of 32 bits takes four weights, with their
// offset, and four signed activations. Include after <hwy/highway.h>.

#if defined(ORTBRIDGE_DOT_PRODUCTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ORTBRIDGE_DOT_PRODUCTS_INL_H
#undef ORTBRIDGE_DOT_PRODUCTS_INL_H
#else
#define ORTBRIDGE_DOT_PRODUCTS_INL_H
#endif

#include <hwy/highway.h>

#include "kernels/image/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE::dot_products {

namespace hn = hwy::HWY_NAMESPACE;
using IntTag = hn::RebindToSigned<lanes::Tag>;
using ShortTag = hn::Repartition<int16_t, IntTag>;
using ByteTag = hn::Repartition<uint8_t, IntTag>;
using Ints = hn::Vec<IntTag>;
using Shorts = hn::Vec<ShortTag>;

// What a way does unless it says otherwise.
struct Usual {
  static constexpr int kRows = 6;
  // The width of a tile of more than two rows.
  static constexpr int kVectors = 2;
  // Whether it takes two rows and two steps at once.
  static constexpr bool kSquares = false;
  // Whether each half of a group is summed by itself.
  static constexpr bool kHalves = false;
  static HWY_INLINE Ints start(int32_t offset) { return hn::Set(IntTag(), offset); }
  static HWY_INLINE Ints weights(Ints bytes) { return bytes; }
  static HWY_INLINE Ints activations(int32_t bytes) { return hn::Set(IntTag(), bytes); }
  static HWY_INLINE Ints total(Ints sum) { return sum; }
};

// For any processor and any levels: the bytes are widened first.
struct Widened : Usual {
  static constexpr int kRows = HWY_REGISTERS >= 32 ? 6 : 3;
  struct Halves {
    Shorts even, odd;
  };

  static HWY_INLINE Halves weights(Ints bytes) {
    const hn::RebindToUnsigned<ShortTag> d;
    return {hn::And(hn::BitCast(ShortTag(), bytes), hn::Set(ShortTag(), 0xFF)),
            hn::BitCast(ShortTag(), hn::ShiftRight<8>(hn::BitCast(d, bytes)))};
  }
  // Each activation is left in the upper half of its 16 bits, so the sums are 256 times too large.
  static HWY_INLINE Ints start(int32_t offset) {
    return hn::ShiftLeft<8>(hn::Set(IntTag(), offset));
  }
  static HWY_INLINE Halves activations(int32_t bytes) {
    const Shorts both = hn::BitCast(ShortTag(), hn::Set(IntTag(), bytes));
    return {hn::ShiftLeft<8>(both), hn::AndNot(hn::Set(ShortTag(), 0xFF), both)};
  }
  static HWY_INLINE Ints add(Ints sum, const Halves& w, const Halves& a) {
    sum = hn::Add(sum, hn::Add(hn::WidenMulPairwiseAdd(IntTag(), w.even, a.even),
                               hn::WidenMulPairwiseAdd(IntTag(), w.odd, a.odd)));
    // Or the compiler regroups the sum over all steps, and spills.
#if HWY_ARCH_X86
    asm volatile("" : "+v"(sum.raw));
#elif HWY_ARCH_ARM_A64
    asm volatile("" : "+w"(sum.raw));
#endif
    return sum;
  }
  static HWY_INLINE Ints total(Ints sum) { return hn::ShiftRight<8>(sum); }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
// Two 16-bit sums in each lane: see integer_tile.h. They may wrap on the way.
struct ShortSums : Usual {
  static constexpr int kRows = HWY_REGISTERS >= 32 ? 6 : 5;
  static constexpr bool kHalves = true;

  static HWY_INLINE Ints add(Ints sum, Ints w, Ints a) {
    // As intrinsics, the compiler does all the multiplications first, and spills.
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sum.raw), "=&v"(products.raw)
        : "v"(w.raw), "v"(a.raw));
    return sum;
  }
  static HWY_INLINE Ints total(Ints sum) {
    return hn::WidenMulPairwiseAdd(IntTag(), hn::BitCast(ShortTag(), sum), hn::Set(ShortTag(), 1));
  }
};

struct Vnni : Usual {
  static HWY_INLINE Ints add(Ints sum, Ints w, Ints a) {
    if constexpr (HWY_TARGET == HWY_AVX2) {
      asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(w.raw), "x"(a.raw));
    } else {
      asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(w.raw), "v"(a.raw));
    }
    return sum;
  }
};
#endif

#if HWY_ARCH_ARM_A64
// Both operands are signed, so the weights lose their offset as they are loaded.
struct ArmDot : Usual {
  static constexpr int kVectors = 4;
  static HWY_INLINE Ints start(int32_t /*offset*/) { return hn::Zero(IntTag()); }
  static HWY_INLINE Ints weights(Ints bytes) {
    return hn::Xor(bytes, hn::BitCast(IntTag(), hn::Set(ByteTag(), 0x80)));
  }
  static HWY_INLINE int32_t activations(int32_t bytes) { return bytes; }
  static HWY_INLINE Ints add(Ints sum, Ints w, int32_t a) {
    asm volatile(".arch armv8.2-a+dotprod+i8mm+bf16\n\tsdot %0.4s, %1.16b, %2.4b[0]"
                 : "+w"(sum.raw)
                 : "w"(w.raw), "w"(a));
    return sum;
  }
};

// i8mm multiplies two columns by two rows, over two steps. So while a group is summed, two
// neighbouring rows of `sums` hold squares: those of the first two columns, and of the other two.
struct ArmSquares : Usual {
  static constexpr int kVectors = 4;
  static constexpr bool kSquares = true;
  // For a tile of an odd number of rows.
  using Odd = ArmDot;

  static HWY_INLINE Ints start(int32_t /*offset*/) { return hn::Zero(IntTag()); }

  template <int Rows, int Vectors, class Weights, class Activations>
  static HWY_INLINE void add_turn(Ints (&sums)[Rows][Vectors], const Weights& weights_of,
                                  const Activations& activations_of) {
    const IntTag d;
    const hn::Full64<int64_t> half;
    Ints rows[Rows / 2];
#pragma GCC unroll 3
    for (int r = 0; r < Rows; r += 2) {
      const auto upper = hn::Set(half, activations_of(r + 1));
      rows[r / 2] = hn::BitCast(
          d, hn::Combine(hn::Full128<int64_t>(), upper, hn::Set(half, activations_of(r))));
    }
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const Ints even = weights_of(0, v), odd = weights_of(1, v);
      const Ints columns[2] = {hn::InterleaveLower(d, even, odd),
                               hn::InterleaveUpper(d, even, odd)};
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        asm volatile(".arch armv8.2-a+dotprod+i8mm+bf16\n\tusmmla %0.4s, %1.16b, %2.16b"
                     : "+w"(sums[r][v].raw)
                     : "w"(columns[r % 2].raw), "w"(rows[r / 2].raw)
                     : "memory");
      }
    }
  }
  // The sums of row r, where `start` is what a row's sum starts from.
  template <int Rows, int Vectors>
  static HWY_INLINE Ints row_of(const Ints (&sums)[Rows][Vectors], int r, int v, int32_t start) {
    const Ints low = sums[r & ~1][v], high = sums[r | 1][v];
    const IntTag d;
    return hn::Add(r % 2 == 0 ? hn::ConcatEven(d, high, low) : hn::ConcatOdd(d, high, low),
                   hn::Set(d, start));
  }
};
#endif

}  // namespace ortbridge::kernels::HWY_NAMESPACE::dot_products
HWY_AFTER_NAMESPACE();

#endif
