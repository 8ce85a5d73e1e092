// Gemm(a, b, addend?) = alpha * a @ b + addend, for a [..., M, K] and b [..., K, N] whose leading
// axes broadcast. a and b are both float32 or both bfloat16; the addend and the result are float32.
//
// With the attribute `packed_columns`, which is N, b is the output of PackWeight. With `epilogue`,
// a pointwise program whose input `product_input` is that result, the node gives the program's
// outputs and its inputs after the addend are the program's others.
#include <algorithm>
#include <utility>

#include "kernels/core/strided_copy.h"
#include "kernels/gemm/epilogue.h"
#include "kernels/gemm/matmul.h"
#include "kernels/gemm/pairs.h"
#include "kernels/gemm/stack.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {
namespace {

Dims with_matrix(Dims shape, int64_t rows, int64_t columns) {
  shape[-2] = rows;
  shape[-1] = columns;
  return shape;
}

bool rows_continue(const Tensor& tensor, int axis) {
  return tensor.shape[-2] == 1 || tensor.strides[axis] == tensor.shape[-2] * tensor.strides[-2];
}

void join_rows(Tensor& tensor, int axis) {
  if (tensor.shape[-2] == 1) tensor.strides[-2] = tensor.strides[axis];
  tensor.shape[-2] *= std::exchange(tensor.shape[axis], 1);
}

// Matrices that share their right operand are the rows of one, if they lie evenly apart.
void join_batches(Matmul& p, Tensor* addend) {
  for (int axis = p.c.rank() - 3; axis >= 0; --axis) {
    if (p.c.shape[axis] == 1) continue;
    if (!p.packed && p.b.strides[axis] != 0) return;
    if (!rows_continue(p.a, axis) || (addend && !rows_continue(*addend, axis))) return;
    join_rows(p.a, axis);
    join_rows(p.c, axis);
    if (addend) join_rows(*addend, axis);
    if (!p.packed) p.b.shape[axis] = 1;
  }
}

// A panel would be mostly padding, so the large operand is to be read along its contiguous axis.
void suit_few_columns(Context& context, Matmul& p, Tensor* addend) {
  const int64_t columns = p.c.shape[-1];
  if (p.packed || columns > 8) return;
  if (p.a.strides[-1] == 1) {
    if (p.b.strides[-2] != 1 && p.a.shape[-2] >= 32 && p.a.shape[-1] >= 64) {
      p.b = transposed(context.dense(transposed(p.b)));
    }
  } else if (columns == 1 && !p.epilogue && p.a.strides[-2] == 1 &&
             (!addend || addend->strides[-2] == 1)) {
    p.a = transposed(std::exchange(p.b, transposed(p.a)));
    p.c = transposed(p.c);
    if (addend) *addend = transposed(*addend);
  }
}

class Gemm : public Kernel {
 public:
  explicit Gemm(const AttributeReader& attributes)
      : alpha_(attributes.real("alpha").value_or(1)),
        packed_columns_(attributes.integer("packed_columns")),
        product_input_(attributes.integer("product_input").value_or(0)) {
    require(packed_columns_.value_or(0) >= 0 && packed_columns_.value_or(0) <= INT32_MAX,
            "packed_columns must be a number of columns, not ", packed_columns_.value_or(0));
    if (const auto text = attributes.text("epilogue")) program_.emplace(*text);
  }

  void run(Context& context) const override {
    const DType dtype = operand_dtype(context);
    Matmul p{.a = context.input(0, dtype),
             .b = context.input(1, dtype),
             .packed = packed_columns_.has_value(),
             .scale = alpha_};
    const Dims shape = result_shape(p.a, p.b);
    std::optional<Epilogue> epilogue;
    if (program_) {
      p.epilogue = &epilogue.emplace(context, *program_, product_input_, 3, shape);
      p.c = {epilogue->room_for_product(), DType::float32, shape, dense_strides(shape)};
    } else {
      p.c = context.output(0, DType::float32, shape);
    }
    std::optional<Tensor> addend;
    if (context.has_input(2)) addend = context.input(2, DType::float32).broadcast_to(shape);
    if (p.c.numel() == 0) return;
    if (addend && addend->strides[-1] != 1 && shape[-1] > 1) {
      if (p.c.data == nullptr) p.c.data = context.scratch<float>(p.c.numel());
      copy(context, *addend, p.c);
      addend = p.c;
    }

    // An empty sum is that of one zero.
    float zero = 0;
    if (p.a.shape[-1] == 0) {
      p.a = {&zero, DType::float32, {shape[-2], 1}, {0, 0}};
      p.b = {&zero, DType::float32, {1, shape[-1]}, {0, 0}};
      p.packed = false;
      p.scale = 1;
    }
    if (p.packed) p.b = context.dense(p.b);
    if (p.a.dtype == DType::bfloat16) read_bfloat16(context, p);
    const int64_t depth = p.a.shape[-1];
    p.a = p.a.broadcast_to(with_matrix(shape, shape[-2], depth));
    if (!p.packed) p.b = p.b.broadcast_to(with_matrix(shape, depth, shape[-1]));
    Tensor* added = addend ? &*addend : nullptr;
    join_batches(p, added);
    suit_few_columns(context, p, added);
    p.addend = added;
    std::span<char> workspace;
    run_matmul(context, p, workspace);
  }

 private:
  Dims result_shape(const Tensor& a, const Tensor& b) const {
    require(a.rank() >= 2 && b.rank() >= 2, "the operands must be matrices, but their shapes are ",
            a.shape, " and ", b.shape);
    if (packed_columns_) {
      const int64_t joined = a.dtype == DType::bfloat16 ? 2 : 1;
      const Dims expected{ceil_div(*packed_columns_, kPanelWidth), ceil_div(a.shape[-1], joined),
                          joined * kPanelWidth};
      require(b.shape == expected, "the packed operand must have shape ", expected, ", not ",
              b.shape);
      return with_matrix(a.shape, a.shape[-2], *packed_columns_);
    }
    Dims shape;
    bool fits = a.shape[-1] == b.shape[-2];
    for (int d = -std::max(a.rank(), b.rank()); d < -2; ++d) {
      const int64_t left = -d <= a.rank() ? a.shape[d] : 1;
      const int64_t right = -d <= b.rank() ? b.shape[d] : 1;
      fits = fits && (left == right || left == 1 || right == 1);
      shape.push_back(left == 1 ? right : left);
    }
    require(fits, "shapes ", a.shape, " and ", b.shape, " cannot be multiplied");
    shape.push_back(a.shape[-2]);
    shape.push_back(b.shape[-1]);
    return shape;
  }

  float alpha_;
  std::optional<int64_t> packed_columns_;
  int64_t product_input_;
  std::optional<pointwise::Program> program_;
};

const Register<Gemm> kGemm("Gemm");

}  // namespace
}  // namespace ortbridge::kernels
