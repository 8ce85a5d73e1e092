#include "kernels/gemm/pairs.h"

#include "kernels/core/simd.h"
#include "kernels/core/strided_copy.h"
#include "kernels/elementwise/program.h"
#include "kernels/gemm/stack.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {
namespace {

#ifdef __x86_64__
// Gives how many it did.
[[gnu::target("avx512f")]] int64_t interleave_vectors(const uint16_t* low, const uint16_t* high,
                                                      int64_t count, uint32_t* pairs) {
  using Words = uint16_t __attribute__((vector_size(32), aligned(2), may_alias));
  using Pairs = uint32_t __attribute__((vector_size(64), aligned(4), may_alias));
  int64_t i = 0;
  for (; i + kPanelWidth <= count; i += kPanelWidth) {
    *reinterpret_cast<Pairs*>(pairs + i) =
        __builtin_convertvector(*reinterpret_cast<const Words*>(low + i), Pairs) |
        __builtin_convertvector(*reinterpret_cast<const Words*>(high + i), Pairs) << 16;
  }
  return i;
}
#endif

bool lies_in_pairs(const Tensor& tensor, int axis) {
  bool even = reinterpret_cast<uintptr_t>(tensor.data) % sizeof(float) == 0;
  for (int d = -tensor.rank(); d < 0; ++d) {
    even = even && (d == axis || tensor.shape[d] == 1 || tensor.strides[d] % 2 == 0);
  }
  return even && tensor.strides[axis] == 1 && tensor.shape[axis] % 2 == 0;
}

// Copies contiguous rows of odd length, or at odd places, to even ones.
Tensor with_padded_rows(Context& context, const Tensor& rows) {
  Tensor padded = rows;
  padded.shape[-1] = round_up(rows.shape[-1], 2);
  padded.strides = dense_strides(padded.shape);
  padded.data = context.scratch<uint16_t>(padded.numel());
  for (int64_t end = padded.numel(); end > 0; end -= padded.shape[-1])
    padded.as<uint16_t>()[end - 1] = 0;
  copy(context, rows, {padded.data, padded.dtype, rows.shape, padded.strides});
  return padded;
}

Tensor paired_rows(Context& context, const Tensor& matrices) {
  const int64_t depth = matrices.shape[-2];
  const int64_t columns = matrices.shape[-1];
  Tensor result{nullptr, DType::float32, matrices.shape, {}};
  const int64_t rows = result.shape[-2] = ceil_div(depth, 2);
  result.strides = dense_strides(result.shape);
  result.data = context.scratch<uint32_t>(result.numel());
  context.parallel_ranges(result.numel() / columns, columns, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t k = row % rows * 2;
      const uint16_t* low =
          matrices.as<uint16_t>() + matrix_offset(matrices, row / rows) + k * matrices.strides[-2];
      interleave(low, k + 1 < depth ? low + matrices.strides[-2] : nullptr, matrices.strides[-1],
                 columns, result.as<uint32_t>() + row * columns);
    }
  });
  return result;
}

}  // namespace

void interleave(const uint16_t* low, const uint16_t* high, int64_t step, int64_t count,
                uint32_t* pairs) {
  int64_t i = 0;
#ifdef __x86_64__
  if (step == 1 && high != nullptr && simd_target() == Simd::avx512) {
    i = interleave_vectors(low, high, count, pairs);
  }
#endif
  for (; i < count; ++i) pairs[i] = low[i * step] | (high ? uint32_t{high[i * step]} << 16 : 0);
}

void round_to_pairs(const Matrix& source, int64_t rows, int64_t columns, float* target) {
  static const pointwise::Program kRound("input float32; cast bfloat16 %0; output %1");
  const Rectangle windows[] = {rectangle_at(source.data, source.row_stride, source.column_stride),
                               rectangle_at(target, columns)};
  kRound.run(rows, columns, windows);
}

void widen_window(int64_t rows, int64_t columns, const Rectangle& from, const Rectangle& to) {
  static const pointwise::Program kWiden("input bfloat16; cast float32 %0; output %1");
  const Rectangle windows[] = {from, to};
  kWiden.run(rows, columns, windows);
}

Tensor widened(Context& context, const Tensor& tensor) {
  const Tensor source = context.dense(tensor);
  auto* floats = context.scratch<float>(source.numel());
  context.parallel_ranges(source.numel(), 1, [&](int64_t begin, int64_t end, int) {
    widen_window(1, end - begin, rectangle_at(source.as<uint16_t>() + begin, 0),
                 rectangle_at(floats + begin, 0));
  });
  return {floats, DType::float32, source.shape, source.strides};
}

DType operand_dtype(const Context& context) {
  return context.input(0).dtype == DType::bfloat16 ? DType::bfloat16 : DType::float32;
}

Tensor paired(Context& context, const Tensor& matrices, int axis) {
  if (lies_in_pairs(matrices, axis)) {
    Tensor result = matrices;
    result.dtype = DType::float32;
    result.shape[axis] /= 2;
    for (int d = -result.rank(); d < 0; ++d) result.strides[d] /= d == axis ? 1 : 2;
    return result;
  }
  if (matrices.strides[axis] == 1) {
    if (axis == -2) return transposed(paired(context, transposed(matrices), -1));
    return paired(context, with_padded_rows(context, matrices), -1);
  }
  if (axis == -1) return transposed(paired_rows(context, transposed(matrices)));
  return paired_rows(context, matrices);
}

}  // namespace ortbridge::kernels
