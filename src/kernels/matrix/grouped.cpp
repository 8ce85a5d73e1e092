// The products of a mixture of experts. The rows of x [S, K] are sorted by expert, and operand 2
// holds the row at which each expert's end.
#include <utility>

#include "kernels/matrix/product.h"

namespace ortbridge::kernels {
namespace {

Tensor rows_of(Tensor matrix, int64_t begin, int64_t end) {
  matrix.data = matrix.as<float>() + begin * matrix.strides[0];
  matrix.shape[0] = end - begin;
  return matrix;
}

Tensor matrix_of(const Tensor& stack, int64_t index) {
  return {stack.as<float>() + index * stack.strides[0],
          stack.dtype,
          {stack.shape[1], stack.shape[2]},
          {stack.strides[1], stack.strides[2]}};
}

void multiply(Context& context, const Tensor& a, const Tensor& b, const Tensor& c,
              std::span<char>& workspace) {
  if (c.numel() == 0 || a.numel() == 0) {
    std::fill_n(c.as<float>(), c.numel(), 0);
  } else {
    run_product(context, {.a = a, .b = b, .c = c}, workspace);
  }
}

// Where each group starts, and where the last one ends.
std::vector<int64_t> borders(Context& context, int64_t rows) {
  const Tensor ends = context.dense(context.input(2, DType::int64, 1));
  std::vector<int64_t> result{0};
  for (const int64_t end : std::span(ends.as<int64_t>(), ends.shape[0])) {
    require(end >= result.back() && end <= rows, "the offsets must ascend to at most ", rows,
            ", but one is ", end);
    result.push_back(end);
  }
  return result;
}

// x, weights [E, K, N], ends -> [S, N], in which the rows of no expert are 0
class GroupedGemm : public Kernel {
 public:
  explicit GroupedGemm(const Attributes&) {}

  void run(Context& context) const override {
    const Tensor& x = context.input(0, DType::float32, 2);
    const Tensor& weights = context.input(1, DType::float32, 3);
    const std::vector<int64_t> at = borders(context, x.shape[0]);
    require(weights.shape[0] + 1 == at.size() && weights.shape[1] == x.shape[1], "weights of ",
            weights.shape, " do not fit ", at.size() - 1, " groups of ", x.shape);
    const Tensor out = context.output(0, x.dtype, {x.shape[0], weights.shape[2]});
    std::span<char> workspace;
    for (int64_t e = 0; e < weights.shape[0]; ++e) {
      multiply(context, rows_of(x, at[e], at[e + 1]), matrix_of(weights, e),
               rows_of(out, at[e], at[e + 1]), workspace);
    }
    std::fill(out.as<float>() + at.back() * out.shape[1], out.as<float>() + out.numel(), 0);
  }
};

// x, y [S, N], ends -> [E, K, N]: each group's x' y, which is the gradient of its weights
class GroupedGemmGrad : public Kernel {
 public:
  explicit GroupedGemmGrad(const Attributes&) {}

  void run(Context& context) const override {
    const Tensor& x = context.input(0, DType::float32, 2);
    const Tensor& y = context.input(1, DType::float32, 2);
    require(x.shape[0] == y.shape[0], "y must have ", x.shape[0], " rows, not ", y.shape[0]);
    const std::vector<int64_t> at = borders(context, x.shape[0]);
    const int64_t groups = context.input(2).shape[0];
    const Tensor out = context.output(0, x.dtype, {groups, x.shape[1], y.shape[1]});
    std::span<char> workspace;
    for (int64_t e = 0; e < groups; ++e) {
      Tensor turned = rows_of(x, at[e], at[e + 1]);
      std::swap(turned.shape[0], turned.shape[1]);
      std::swap(turned.strides[0], turned.strides[1]);
      multiply(context, turned, rows_of(y, at[e], at[e + 1]), matrix_of(out, e), workspace);
    }
  }
};

const Register<GroupedGemm> kGroupedGemm("GroupedGemm");
const Register<GroupedGemmGrad> kGroupedGemmGrad("GroupedGemmGrad");

}  // namespace
}  // namespace ortbridge::kernels
