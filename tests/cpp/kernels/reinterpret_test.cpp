#include <gtest/gtest.h>

#include "kernel_harness.h"

namespace ortbridge::testing {
namespace {

AttributeMap to(DType dtype) { return {{"to", static_cast<int64_t>(dtype)}}; }

TEST(Reinterpret, KeepsTheBytesOfAStridedTensor) {
  const Array x = Array::of<float>(DType::float32, {2, 2}, {1, 2, -0.0f, 4}).permuted({1, 0});
  const Array y = run_kernel("Reinterpret", to(DType::int64), {x})[0];
  ASSERT_EQ(y.shape, (Dims{2, 1}));
  EXPECT_EQ(y.at<uint64_t>({0, 0}), 0x800000003F800000);
  EXPECT_EQ(y.at<uint64_t>({1, 0}), 0x4080000040000000);
  EXPECT_EQ(run_kernel("Reinterpret", to(DType::uint8), {x})[0].shape, (Dims{2, 8}));
}

TEST(Reinterpret, RefusesPartsOfElementsAndBools) {
  const Array x = Array::random({3}, 1);
  EXPECT_THROW(run_kernel("Reinterpret", to(DType::int64), {x}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Reinterpret", to(DType::boolean), {x}), std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
