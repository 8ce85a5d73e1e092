// GroupedGemm(a, b, ends) is the product of a mixture of experts. Group g is the range
// [ends[g - 1], ends[g]) of an axis of length S:
//
//   a [S, K], b [G, K, N] gives [S, N]: each group of rows has its own matrix. Other rows are 0.
//   a [M, S], b [S, N] gives [G, M, N]: each group of the summed axis has its own result.
//
// a and b are both float32 or both bfloat16, `ends` is int64, and the result is float32.
#include <algorithm>

#include "kernels/gemm/formats/format.h"
#include "kernels/gemm/pairs.h"
#include "kernels/gemm/stack.h"

namespace ortbridge::kernels {
namespace {

Tensor rows_of(const Tensor& matrix, int64_t begin, int64_t end) {
  return {matrix.as<char>() + begin * matrix.strides[0] * size_of(matrix.dtype),
          matrix.dtype,
          {end - begin, matrix.shape[1]},
          matrix.strides};
}

Tensor matrix_of(const Tensor& stack, int64_t index) {
  return {stack.as<char>() + index * stack.strides[0] * size_of(stack.dtype),
          stack.dtype,
          {stack.shape[1], stack.shape[2]},
          {stack.strides[1], stack.strides[2]}};
}

void clear(const Tensor& dense) { std::fill_n(dense.as<float>(), dense.numel(), 0.0F); }

class GroupedGemm : public Kernel {
 public:
  explicit GroupedGemm(const AttributeReader&) {}

  void run(Context& context) const override {
    const DType dtype = operand_dtype(context);
    const Tensor& a = context.input(0, dtype, 2);
    const Tensor& b = context.input(1, dtype);
    const Tensor ends = context.dense(context.input(2, DType::int64, 1));
    const int64_t groups = ends.shape[0];
    const bool by_rows = b.rank() == 3;
    require((by_rows ? b.shape[0] == groups : b.rank() == 2) && b.shape[-2] == a.shape[1],
            "shapes ", a.shape, " and ", b.shape, " cannot be multiplied in ", groups, " groups");
    const int64_t length = a.shape[by_rows ? 0 : 1];
    const Tensor c =
        context.output(0, DType::float32,
                       by_rows ? Dims{length, b.shape[2]} : Dims{groups, a.shape[0], b.shape[1]});
    if (c.numel() == 0) return;

    std::span<char> workspace;
    int64_t begin = 0;
    for (int64_t g = 0; g < groups; ++g) {
      const int64_t end = ends.as<int64_t>()[g];
      require(end >= begin && end <= length, "offset ", g, " must be from ", begin, " to ", length,
              ", not ", end);
      Matmul p = by_rows ? Matmul{.a = rows_of(a, begin, end),
                                  .b = matrix_of(b, g),
                                  .c = rows_of(c, begin, end)}
                         : Matmul{.a = transposed(rows_of(transposed(a), begin, end)),
                                  .b = rows_of(b, begin, end),
                                  .c = matrix_of(c, g)};
      begin = end;
      if (p.a.numel() == 0) {
        clear(p.c);
        continue;
      }
      weight_format(dtype).multiply(context, p, workspace);
    }
    if (by_rows) clear(rows_of(c, begin, length));
  }
};

const Register<GroupedGemm> kGroupedGemm("GroupedGemm");

}  // namespace
}  // namespace ortbridge::kernels
