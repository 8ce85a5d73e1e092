// Gemm(a, b, addend?) = alpha * a @ b + addend, for a [..., M, K] and b [..., K, N] whose leading
// axes broadcast. With the attribute `packed_columns`, which is N, b is the output of PackWeight.
#include <algorithm>
#include <utility>

#include "kernels/matrix/product.h"
#include "kernels/matrix/tile.h"
#include "kernels/strided_copy.h"

namespace ortbridge::kernels {
namespace {

Tensor transposed(Tensor tensor) {
  std::swap(tensor.shape[-1], tensor.shape[-2]);
  std::swap(tensor.strides[-1], tensor.strides[-2]);
  return tensor;
}

Dims leading_axes(const Tensor& a, const Tensor& b) {
  Dims batch;
  for (int d = -std::max(a.rank(), b.rank()); d < -2; ++d) {
    const int64_t size = -d <= a.rank() ? a.shape[d] : 1;
    batch.push_back(size == 1 && -d <= b.rank() ? b.shape[d] : size);
  }
  return batch;
}

Dims with_matrix(Dims batch, int64_t rows, int64_t columns) {
  batch.push_back(rows);
  batch.push_back(columns);
  return batch;
}

bool rows_continue(const Tensor& tensor, int axis) {
  return tensor.shape[-2] == 1 || tensor.strides[axis] == tensor.shape[-2] * tensor.strides[-2];
}

void join_rows(Tensor& tensor, int axis) {
  if (tensor.shape[-2] == 1) tensor.strides[-2] = tensor.strides[axis];
  tensor.shape[-2] *= std::exchange(tensor.shape[axis], 1);
}

// Matrices that share their right operand are the rows of one, if they lie evenly apart.
void join_batches(Product& p, Tensor* addend) {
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
void suit_few_columns(Context& context, Product& p, Tensor* addend) {
  const int64_t columns = p.c.shape[-1];
  if (p.packed || columns > 8) return;
  if (p.a.strides[-1] == 1) {
    if (p.b.strides[-2] != 1 && p.a.shape[-2] >= 32 && p.a.shape[-1] >= 64) {
      p.b = transposed(context.dense(transposed(p.b)));
    }
  } else if (columns == 1 && p.a.strides[-2] == 1 && (!addend || addend->strides[-2] == 1)) {
    p.a = transposed(std::exchange(p.b, transposed(p.a)));
    p.c = transposed(p.c);
    if (addend) *addend = transposed(*addend);
  }
}

class Gemm : public Kernel {
 public:
  explicit Gemm(const Attributes& attributes)
      : alpha_(attributes.real("alpha").value_or(1)),
        packed_columns_(attributes.integer("packed_columns")) {
    require(packed_columns_.value_or(0) >= 0 && packed_columns_.value_or(0) <= INT32_MAX,
            "packed_columns must be a number of columns, not ", packed_columns_.value_or(0));
  }

  void run(Context& context) const override {
    const Tensor& a = context.input(0, DType::float32);
    const Tensor& b = context.input(1, DType::float32);
    require(a.rank() >= 2 && b.rank() >= 2, "the operands must be matrices, but their shapes are ",
            a.shape, " and ", b.shape);
    const int64_t depth = a.shape[-1];
    require(b.shape[-2] == depth, "shapes ", a.shape, " and ", b.shape, " cannot be multiplied");
    const int64_t columns = packed_columns_.value_or(b.shape[-1]);
    const Dims batch = leading_axes(a, packed_columns_ ? a : b);

    Product p{.a = a.broadcast_to(with_matrix(batch, a.shape[-2], depth)),
              .b = packed_columns_ ? panels(context, b)
                                   : b.broadcast_to(with_matrix(batch, depth, columns)),
              .packed = packed_columns_.has_value(),
              .c = context.output(0, DType::float32, with_matrix(batch, a.shape[-2], columns)),
              .scale = alpha_};
    std::optional<Tensor> addend;
    if (context.has_input(2)) addend = context.input(2, DType::float32).broadcast_to(p.c.shape);
    if (p.c.numel() == 0) return;
    if (addend && (depth == 0 || (addend->strides[-1] != 1 && columns > 1))) {
      copy(context, *addend, p.c);
      addend = p.c;
    }
    if (depth == 0) {
      if (!addend) std::fill_n(p.c.as<float>(), p.c.numel(), 0.0F);
      return;
    }
    Tensor* added = addend ? &*addend : nullptr;
    join_batches(p, added);
    suit_few_columns(context, p, added);
    p.addend = added;
    run_product(context, p);
  }

 private:
  Tensor panels(Context& context, const Tensor& b) const {
    const Dims expected{ceil_div(*packed_columns_, kPanelWidth), b.shape[-2], kPanelWidth};
    require(b.shape == expected, "the packed operand must have shape ", expected, ", not ",
            b.shape);
    return context.dense(b);
  }

  float alpha_;
  std::optional<int64_t> packed_columns_;
};

// PackWeight(b [K, N]) gives the panels [ceil(N / 16), K, 16], padded with zeros.
class PackWeight : public Kernel {
 public:
  explicit PackWeight(const Attributes&) {}

  void run(Context& context) const override {
    const Tensor& b = context.input(0, DType::float32, 2);
    const int64_t depth = b.shape[0];
    const int64_t columns = b.shape[1];
    const int64_t count = ceil_div(columns, kPanelWidth);
    const Tensor panels = context.output(0, DType::float32, {count, depth, kPanelWidth});
    if (panels.numel() == 0) return;
    const Matrix source{b.as<float>(), b.strides[0], b.strides[1]};
    context.parallel_ranges(count, depth * kPanelWidth, [&](int64_t begin, int64_t end, int) {
      const int64_t first = begin * kPanelWidth;
      pack_panels(source.from(0, first), depth, std::min(end * kPanelWidth, columns) - first,
                  panels.as<float>() + first * depth);
    });
  }
};

const Register<Gemm> kGemm("Gemm");
const Register<PackWeight> kPackWeight("PackWeight");

}  // namespace
}  // namespace ortbridge::kernels
