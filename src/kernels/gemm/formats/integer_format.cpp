#include "kernels/gemm/formats/integer_format.h"

#include <bit>
#include <cmath>

#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/quantize_rows.h"

namespace ortbridge::kernels {
namespace {

template <bool kNibbles>
void write_group(const ColumnGroup& group, int64_t column, uint8_t* block) {
  using Block = WeightBlock<kNibbles>;
  for (int64_t k = 0; k < kGroupDepth; k += kNibbles ? 8 : 4) {
    uint32_t codes[2] = {};
    std::memcpy(codes, group.codes + k, kNibbles ? 8 : 4);
    const uint32_t word = codes[0] | codes[1] << 4;
    std::memcpy(block + Block::place(k, column), &word, sizeof(word));
  }
  const uint16_t scale = std::bit_cast<uint32_t>(group.scale) >> 16;
  std::memcpy(block + Block::kScales + column * sizeof(scale), &scale, sizeof(scale));
}

template <bool kNibbles>
ColumnGroup read_group(const uint8_t* block, int64_t column) {
  using Block = WeightBlock<kNibbles>;
  ColumnGroup group;
  for (int64_t k = 0; k < kGroupDepth; k += 4) {
    uint32_t word = 0;
    std::memcpy(&word, block + Block::place(k, column), sizeof(word));
    if constexpr (kNibbles) word = word >> (k % 8) & 0x0F0F0F0F;
    std::memcpy(group.codes + k, &word, sizeof(word));
  }
  uint16_t scale = 0;
  std::memcpy(&scale, block + Block::kScales + column * sizeof(scale), sizeof(scale));
  group.scale = std::bit_cast<float>(uint32_t{scale} << 16);
  return group;
}

}  // namespace

float nearest_bfloat16(float x) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0x8000) & 0xFFFF0000);
}

float bfloat16_outwards(float x) {
  return std::bit_cast<float>((std::bit_cast<uint32_t>(x) + 0xFFFF) & 0xFFFF0000);
}

void IntegerFormat::pack_groups(Context& context, const Tensor& weight, const Tensor& panels,
                                const std::function<ColumnGroup(void*)>& encode) const {
  const int64_t groups = panels.shape[1];
  const size_t width = size_of(weight.dtype);
  const Rectangle source = rectangle_at(weight.data, weight.strides[1], weight.strides[0]);
  const int64_t cost = 8 * kGroupDepth * kGroupColumns;
  context.parallel_ranges(panels.shape[0] * groups, cost, [&](int64_t i, int64_t end, int) {
    for (; i < end; ++i) {
      const int64_t column = i / groups * kGroupColumns, k = i % groups * kGroupDepth;
      alignas(64) float columns[kGroupColumns * kGroupDepth] = {};
      const Rectangle staged = rectangle_at(columns, kGroupDepth);
      copy_rectangle(std::min(kGroupColumns, weight.shape[1] - column),
                     std::min(kGroupDepth, weight.shape[0] - k), width, source.from(column, k),
                     staged);
      uint8_t* block = panels.as<uint8_t>() + i * layout.block_elements;
      for (int64_t j = 0; j < kGroupColumns; ++j) {
        const ColumnGroup group = encode(staged.from(j, 0).start(width));
        nibbles ? write_group<true>(group, j, block) : write_group<false>(group, j, block);
      }
    }
  });
}

IntegerMatmul IntegerFormat::describe(const Matmul& p, const IntegerKernel& kernel) const {
  IntegerMatmul product{.whole = {.rows = p.c.shape[0],
                                  .columns = p.c.shape[1],
                                  .groups = p.b.shape[1],
                                  .b = p.b.as<uint8_t>(),
                                  .nibbles = nibbles,
                                  .c = p.c.as<float>(),
                                  .c_stride = p.c.shape[1],
                                  .scale = p.scale},
                        .kernel = &kernel};
  if (p.addend) product.whole.addend = {p.addend->as<float>(), p.addend->strides[0]};
  if (!p.epilogue && !p.quantized) return product;
  product.finish = [&p, &kernel](const Sums& part) {
    if (p.epilogue) {
      p.epilogue->run(part.row, part.column, part.rows, part.columns,
                      rectangle_at(part.data, part.stride));
    }
    if (!p.quantized) return;
    const int64_t groups = ceil_div(p.c.shape[1], kGroupDepth);
    quantize_rows(
        {part.data, part.stride}, part.rows, part.columns, kernel,
        static_cast<RowGroup*>(p.quantized) + part.row * groups + part.column / kGroupDepth,
        groups);
  };
  return product;
}

void QuantizingFormat::round_groups(Context& context, const Tensor& weight, const Tensor& panels,
                                    ColumnGroup (*round)(const float*)) const {
  pack_groups(context, weight, panels, [&](void* weights) {
    auto* x = static_cast<float*>(weights);
    rotate(x);
    uint32_t peak = 0;
    for (int k = 0; k < kGroupDepth; ++k) peak = std::max(peak, std::bit_cast<uint32_t>(x[k]) << 1);
    const auto unit = std::bit_cast<float>(peak >> 24 << 23);
    // A scale for less would be no normal number.
    if (!std::isfinite(unit) || unit < 1e-34F) {
      ColumnGroup group{.scale = std::isfinite(unit) ? 0 : std::numeric_limits<float>::quiet_NaN()};
      std::ranges::fill(group.codes, nibbles ? 7 : kLevelOffset);
      return group;
    }
    const float inverse = 1 / unit;
    for (int k = 0; k < kGroupDepth; ++k) x[k] *= inverse;
    ColumnGroup group = round(x);
    group.scale *= unit;
    return group;
  });
}

void QuantizingFormat::multiply(Context& context, Matmul& p, std::span<char>&) const {
  const bool is_quantized = p.a.dtype == DType::int32;
  if (is_quantized || p.a.strides[1] != 1) p.a = context.dense(p.a);
  const IntegerKernel& kernel = integer_kernel(true);
  IntegerMatmul product = describe(p, kernel);
  product.rows = [&p, &kernel](int64_t row, int64_t count, RowGroup* buffer) {
    const int64_t groups = p.b.shape[1];
    if (p.a.dtype == DType::int32) return p.a.as<RowGroup>() + row * groups;
    quantize_rows(Matrix{p.a.as<float>(), p.a.strides[0]}.from(row, 0), count, p.a.shape[1], kernel,
                  buffer, groups);
    return buffer;
  };
  run_integer_matmul(context, product);
}

void QuantizingFormat::read_column(const Tensor& panels, int64_t column, int64_t depth,
                                   float* target) const {
  const uint8_t* block = panels.as<uint8_t>() + column / kGroupColumns * panels.strides[0];
  const auto read = nibbles ? read_group<true> : read_group<false>;
  for (int64_t k = 0; k < depth; k += kGroupDepth, block += layout.block_elements) {
    const ColumnGroup group = read(block, column % kGroupColumns);
    float x[kGroupDepth];
    for (int i = 0; i < kGroupDepth; ++i) x[i] = level_of(group.codes[i]) * group.scale;
    rotate_back(x);
    std::copy_n(x, std::min(kGroupDepth, depth - k), target + k);
  }
}

const QuantizingFormat& quantizing_format(std::string_view name) {
  const auto* format = dynamic_cast<const QuantizingFormat*>(&weight_format(name));
  require(format != nullptr, "the format must be one that quantizes, not '", name, "'");
  return *format;
}

}  // namespace ortbridge::kernels
