// A quantized layer that stock ONNX Runtime runs. The graph itself rounds the weights, in blocks of
// 64 with a scale each, and export stores the result.
#include <bit>

#include "ops/image/convolution.h"
#include "ops/index/indexing.h"
#include "ops/linear/matmul.h"
#include "ops/reduce/reduction.h"
#include "passes/quantize/layer.h"
#include "passes/quantize/quantize.h"
#include "schema/weight_layouts.h"

namespace ortbridge {
namespace quantization {
namespace {

constexpr std::string_view kStored = "quantized";

Value stored(Builder& b, Value x) {
  return b.onnx("Identity", {x}, x.type(), {{"label", std::string(kStored)}});
}

// [rows, groups, 64].
Value in_groups(Builder& b, Value matrix) {
  const Value padded = in_whole_groups(b, matrix, 1);
  return b.reshape(padded, {padded.size(0), floor_div(padded.size(1), kGroupDepth), kGroupDepth});
}

// As kernels/gemm/quantize_rows.h: four bits are too few for a group with an outlier.
Value rotated(Builder& b, Value groups) {
  std::vector<float> matrix;
  for (uint64_t i = 0; i < kGroupDepth; ++i) {
    for (uint64_t j = 0; j < kGroupDepth; ++j) {
      const uint64_t flips = std::popcount(i & j) + (0x9E3779B97F4A7C15 >> i);
      matrix.push_back(flips % 2 == 0 ? 0.125F : -0.125F);
    }
  }
  const std::string bytes(reinterpret_cast<const char*>(matrix.data()), 4 * matrix.size());
  return matmul(b, groups, b.constant({DType::float32, {kGroupDepth, kGroupDepth}}, bytes));
}

// Weights are levels * scales. The levels are whole numbers, in float32.
struct Blocks {
  Value levels;  // [columns, groups, 64]
  Value scales;  // [columns, groups]
};

Blocks round_blocks(Builder& b, Value groups, int bits) {
  const int lowest = -(1 << (bits - 1));
  const auto levels_for = [&](Value scale) {
    const Value levels = b.round(groups / scale);
    // A group of zeros has the scale 0, and one with a NaN keeps that in its scale.
    return b.where(b.isnan(levels), 0, b.clamp(levels, lowest, -lowest - 1));
  };
  Value scale = amax(b, b.abs(groups), {2}, true) / (-lowest - 1);
  if (bits == 4) {
    const auto error_of = [&](Value s) {
      return sum_of_squares(b, levels_for(s) * s - groups, {2}, true);
    };
    // There is one more negative level, so the sign is a choice too.
    const Value widest = scale;
    Value least = error_of(scale);
    for (const double share : {0.92, -0.92, 0.84, -0.84, 0.76, -0.76}) {
      const Value error = error_of(widest * share);
      scale = b.where(b.lt(error, least), widest * share, scale);
      least = b.min(error, least);
    }
  }
  return {levels_for(scale), b.squeeze(scale, 2)};
}

// Two levels a byte, from the two halves of `axis`.
Value stored_in_nibbles(Builder& b, Value levels, int axis) {
  const Size half = floor_div(levels.size(axis), 2);
  const Value both = b.slice(levels, axis, 0, half) + b.slice(levels, axis, half, half) * 16 + 136;
  const Value bytes = b.cast(stored(b, b.cast(both, DType::uint8)), DType::float32);
  const Value high = b.floor(bytes / 16);
  return b.concat({bytes - high * 16, high}, axis) - 8;
}

// The operands of MatMulNBits, which are unsigned.
Blocks for_contrib(Builder& b, const Blocks& blocks, int bits) {
  Value codes = blocks.levels + (1 << (bits - 1));
  if (bits == 4) {
    codes =
        b.slice(codes, 2, 0, kGroupDepth / 2, 2) + b.slice(codes, 2, 1, kGroupDepth / 2, 2) * 16;
  }
  return {stored(b, b.cast(codes, DType::uint8)), stored(b, blocks.scales)};
}

// The operands of DequantizeLinear: [depth, columns] and [groups, columns].
Blocks for_standard(Builder& b, const Blocks& blocks, int bits) {
  const Value columns =
      b.reshape(blocks.levels, {blocks.scales.size(0), blocks.scales.size(1) * kGroupDepth});
  const Value levels = b.swap_axes(columns, 0, 1);
  return {bits == 4 ? b.cast(stored_in_nibbles(b, levels, 0), DType::int8)
                    : stored(b, b.cast(levels, DType::int8)),
          stored(b, b.swap_axes(blocks.scales, 0, 1))};
}

bool has_contrib(const Builder& b) { return b.target().operators == OperatorSet::contrib; }

Blocks stored_matrix(Builder& b, const Layer& layer, int bits) {
  const Value groups = in_groups(b, b.swap_axes(matrix_of(b, layer), 0, 1));
  const Blocks blocks = round_blocks(b, bits == 4 ? rotated(b, groups) : groups, bits);
  return has_contrib(b) ? for_contrib(b, blocks, bits) : for_standard(b, blocks, bits);
}

Value linear(Builder& b, const Layer& layer, int bits) {
  const Blocks weight = stored_matrix(b, layer, bits);
  return apply_linear(b, layer, [&](Value rows, Value addend) {
    rows = in_whole_groups(b, rows, 1);
    if (bits == 4) rows = b.reshape(rotated(b, in_groups(b, rows)), rows.shape());
    const Type type{DType::float32, {rows.size(0), layer.columns}};
    constexpr int64_t kInInt8 = 4;
    Value y = has_contrib(b)
                  ? b.onnx("com.microsoft.MatMulNBits", {rows, weight.levels, weight.scales}, type,
                           {{"K", rows.size(1).value()},
                            {"N", layer.columns},
                            {"bits", bits},
                            {"block_size", kGroupDepth},
                            {"accuracy_level", kInInt8}})
                  : b.onnx("MatMul",
                           {rows, b.onnx("DequantizeLinear", {weight.levels, weight.scales},
                                         {DType::float32, weight.levels.shape()},
                                         {{"axis", 0}, {"block_size", kGroupDepth}})},
                           type);
    // ONNX Runtime quantizes the rows too, and a NaN is lost in that.
    y = y + sum(b, rows, {1}, true) * 0;
    if (layer.node->has("alpha")) y = y * layer.node->real("alpha");
    return addend ? y + addend : y;
  });
}

// It reads the tensors that a linear layer with the same weight would.
Value embedding(Builder& b, const Layer& layer) {
  const Blocks table = stored_matrix(b, layer, 8);
  const Value index = b.flatten(layer.node->input(1));
  const Negative negative = layer.node->integer("wrap", 0) ? Negative::wraps : Negative::refused;
  const auto rows_of = [&](Value x) {
    x = b.cast(gather_slices(b, x, has_contrib(b) ? 0 : 1, {index}, negative), DType::float32);
    return has_contrib(b) ? x : b.swap_axes(x, 0, 1);
  };
  const Value scales = rows_of(table.scales);
  Value levels = b.reshape(rows_of(table.levels), {index.size(0), scales.size(1), kGroupDepth});
  if (has_contrib(b)) levels = levels - 128;
  const Value rows =
      b.reshape(levels * b.unsqueeze(scales, 2), {index.size(0), scales.size(1) * kGroupDepth});
  return b.reshape(b.slice(rows, 1, 0, layer.depth), layer.node->output().shape());
}

// ONNX Runtime's integer convolution is slower than its float32 one, so the filter is only stored
// small. It is widened once, as the file is loaded.
Value filter(Builder& b, const Layer& layer, int bits) {
  const Value weight = b.widen(layer.node->input(conv::kWeight));
  const Size length = floor_div(weight.numel(), layer.columns);
  const Blocks blocks =
      round_blocks(b, in_groups(b, b.reshape(weight, {layer.columns, length})), bits);
  const Value levels = bits == 4
                           ? stored_in_nibbles(b, blocks.levels, 2)
                           : b.cast(stored(b, b.cast(blocks.levels, DType::int8)), DType::float32);
  const Value padded = b.reshape(levels * b.unsqueeze(stored(b, blocks.scales), 2),
                                 {layer.columns, levels.size(1) * kGroupDepth});
  return b.reshape(b.slice(padded, 1, 0, length), weight.shape());
}

}  // namespace

Value with_onnx_operators(Builder& b, const Layer& layer) {
  const Node& node = *layer.node;
  const bool is_bfloat16 = layer.format == "bfloat16";
  const int bits = layer.format == "int4" ? 4 : 8;
  Values inputs = node.inputs;
  if (layer.kind == Layer::Kind::convolution) {
    Value& weight = inputs[conv::kWeight];
    weight =
        b.cast(is_bfloat16 ? stored(b, b.cast(weight, DType::bfloat16)) : filter(b, layer, bits),
               weight.dtype());
    return b.rebuild(node, inputs)[0];
  }
  const bool is_linear = layer.kind == Layer::Kind::linear;
  if (!is_bfloat16) return is_linear ? linear(b, layer, bits) : embedding(b, layer);
  const Value matrix = b.widen(stored(b, b.cast(matrix_of(b, layer), DType::bfloat16)));
  if (is_linear) {
    return apply_linear(b, layer, [&](Value rows, Value addend) {
      return matmul(b, rows, matrix, addend, node.real("alpha", 1));
    });
  }
  inputs[0] = b.swap_axes(matrix, 0, 1);
  return b.rebuild(node, inputs)[0];
}

}  // namespace quantization

bool gives_stored_weight(const Node& node) {
  return node.is("Identity") && node.has("label") && node.text("label") == quantization::kStored;
}

}  // namespace ortbridge
