// The random generator: 32 bits as a pure function of a seed and an element's index, so that a
// dropout mask can be drawn again instead of stored. Exported models depend on these exact bits.
//
// Every multiplier is below 2^31, so the same arithmetic fits in int64 with no overflow.
#pragma once

#include <cstdint>

namespace ortbridge::random {

inline constexpr uint32_t kIndexStep = 0x61c88647;
inline constexpr uint32_t kFirstMultiplier = 0x21f0aaad;
inline constexpr uint32_t kSecondMultiplier = 0x735a2d97;

// For each `key`, a permutation in which every bit of x moves every bit of the result.
constexpr uint32_t mix(uint32_t x, uint32_t key) {
  x = (x ^ (x >> 16)) * kFirstMultiplier;
  x = (x ^ (x >> 15) ^ key) * kSecondMultiplier;
  return x ^ (x >> 15);
}

// A seed, scrambled once so that neighbouring seeds give unrelated streams.
struct Stream {
  constexpr explicit Stream(int64_t seed)
      : offset(mix(mix(low(seed), kIndexStep), high(seed))),
        key(mix(mix(high(seed), kFirstMultiplier) ^ offset, low(seed))) {}

  constexpr uint32_t counter_at(int64_t index) const { return low(index) * kIndexStep + offset; }
  constexpr uint32_t key_at(int64_t index) const { return high(index) * kIndexStep + key; }
  constexpr uint32_t bits(int64_t index) const { return mix(counter_at(index), key_at(index)); }
  // A multiple of 2^-24 in [0, 1). Dropout keeps the elements where this is at least float(p).
  constexpr float uniform(int64_t index) const {
    return static_cast<float>(bits(index) >> 8) * 0x1p-24f;
  }

  uint32_t offset;
  uint32_t key;

 private:
  static constexpr uint32_t low(int64_t x) { return static_cast<uint32_t>(x); }
  static constexpr uint32_t high(int64_t x) { return static_cast<uint32_t>(x >> 32); }
};

}  // namespace ortbridge::random
