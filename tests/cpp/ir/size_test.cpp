#include "ir/size.h"

#include <gtest/gtest.h>

#include "ir/window.h"

#include <cmath>
#include <random>

#include "ir/constant.h"
#include "ir/unsupported.h"

namespace ortbridge {
namespace {

const Size kA = Size::symbol("a", 2);
const Size kB = Size::symbol("b", 2);
const Size kSigned = Size::symbol("c", Size::kUnbounded);

TEST(Size, EqualExpressionsHaveOneForm) {
  EXPECT_EQ((kA + 1) * (kB - 1), kB * kA + kB - kA - 1);
  EXPECT_EQ(floor_div((kA + 1) * kB * 6, kA + 1), kB * 6);
  EXPECT_EQ(floor_div(kA * 4 + kB + 6, 2), kA * 2 + floor_div(kB, 2) + 3);
  EXPECT_EQ(max(kA * kB, 1), kA * kB);
  EXPECT_EQ(min(kA, kB), min(kB, kA));
  EXPECT_NE(max(kSigned, 0), kSigned);
  EXPECT_THROW(kA.value(), Unsupported);
}

// A random expression, and its value by plain arithmetic.
std::pair<Size, int64_t> draw(std::mt19937& random, const Bindings& bindings, int depth) {
  if (depth == 0) {
    const size_t leaf = random() % 4;
    const int64_t number = static_cast<int64_t>(random() % 9) - 3;
    if (leaf == 3) return {number, number};
    return {std::vector{kA, kB, kSigned}[leaf], bindings[leaf].second};
  }
  const auto [x, u] = draw(random, bindings, depth - 1);
  const auto [y, v] = draw(random, bindings, static_cast<int>(random() % depth));
  const auto quotient = v == 0 ? 0 : static_cast<int64_t>(std::floor(1.0 * u / v));
  switch (random() % (v == 0 ? 6 : 8)) {
    case 0:
      return {x + y, u + v};
    case 1:
      return {x - y, u - v};
    case 2:
      return {x * y, u * v};
    case 3:
      return {max(x, y), std::max(u, v)};
    case 4:
      return {min(x, y), std::min(u, v)};
    case 5:
      return {less(x, y), u < v ? 1 : 0};
    case 6:
      return {floor_div(x, y), quotient};
    default:
      return {mod(x, y), u - quotient * v};
  }
}

TEST(Size, RandomExpressionsKeepTheirValueAndBound) {
  for (int seed = 0; seed < 2000; ++seed) {
    std::mt19937 random(seed);
    const auto number = [&](int lowest) { return lowest + static_cast<int64_t>(random() % 12); };
    const Bindings bindings{{"a", number(2)}, {"b", number(2)}, {"c", number(-6)}};
    const auto [size, value] = draw(random, bindings, 3);
    ASSERT_EQ(size.evaluate(bindings), value) << size.text();
    ASSERT_LE(size.lowest(), value) << size.text();
  }
}

TEST(Constant, EverySixteenBitFloatSurvivesEncoding) {
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (int bits = 0; bits < 0x10000; ++bits) {
      const std::string bytes{static_cast<char>(bits), static_cast<char>(bits >> 8)};
      const double value = decode_real(bytes, dtype);
      ASSERT_TRUE(std::isnan(value) || encode(value, dtype) == bytes) << value;
    }
  }
  EXPECT_EQ(decode_real(encode(2049.0, DType::float16), DType::float16), 2048);
  EXPECT_EQ(decode_real(encode(65520.0, DType::float16), DType::float16), INFINITY);
}

TEST(MemoryOrder, TakesStridesThatHaveNoValueForLargeSymbols) {
  const Size n = Size::symbol("n", 1);
  EXPECT_EQ(memory_order({3, 5}, {2, floor_div(n, floor_div(16, n))}), (Integers{1, 0}));
}

}  // namespace
}  // namespace ortbridge
