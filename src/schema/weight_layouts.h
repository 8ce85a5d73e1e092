// How each format packs the right operand of a matmul. Its code is one file in
// kernels/gemm/formats/. Exported files hold packed weights, so a released layout never changes.
#pragma once

#include <array>
#include <string_view>

#include "schema/dtype.h"
#include "schema/panel.h"

namespace ortbridge {

// Integer formats sum this many products at a time, and have a scale for each such group.
inline constexpr int64_t kGroupDepth = 64;
inline constexpr int64_t kGroupColumns = 32;
// A quantized activation takes this many int32 for each group: see RowGroup.
inline constexpr int64_t kRowGroupWords = 19;

// A matrix [depth, columns] is cut into blocks, padded with zeros. The blocks of the same columns
// make a panel.
struct WeightLayout {
  std::string_view name;
  // Of the matrix that is packed, and of the result.
  DType source, stored;
  int64_t block_depth, block_columns, block_elements;

  // Whether it is multiplied in integers.
  constexpr bool is_integer() const { return stored == DType::uint8; }
  constexpr std::array<int64_t, 3> packed_shape(int64_t depth, int64_t columns) const {
    return {(columns + block_columns - 1) / block_columns, (depth + block_depth - 1) / block_depth,
            block_elements};
  }
};

// The first of each dtype serves a node that names no format.
inline constexpr WeightLayout kWeightLayouts[] = {
    {"float32", DType::float32, DType::float32, 1, kPanelWidth, kPanelWidth},
    {"bfloat16", DType::bfloat16, DType::bfloat16, 2, kPanelWidth, 2 * kPanelWidth},
    {"float16", DType::float16, DType::float16, 1, kPanelWidth, kPanelWidth},
    {"plain_int8", DType::int8, DType::int8, 1, kPanelWidth, kPanelWidth},
    {"int8", DType::float32, DType::uint8, kGroupDepth, kGroupColumns, 66 * kGroupColumns},
    {"int4", DType::float32, DType::uint8, kGroupDepth, kGroupColumns, 34 * kGroupColumns},
    {"refined_int8", DType::float32, DType::uint8, kGroupDepth, kGroupColumns, 100 * kGroupColumns},
    {"exact_int8", DType::int8, DType::uint8, kGroupDepth, kGroupColumns, 66 * kGroupColumns},
};

// These give null if there is none.
constexpr const WeightLayout* weight_layout(std::string_view name) {
  for (const WeightLayout& layout : kWeightLayouts) {
    if (layout.name == name) return &layout;
  }
  return nullptr;
}

constexpr const WeightLayout* weight_layout(DType dtype) {
  for (const WeightLayout& layout : kWeightLayouts) {
    if (layout.source == dtype) return &layout;
  }
  return nullptr;
}

}  // namespace ortbridge
