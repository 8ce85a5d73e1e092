// Inverse(matrices [..., n, n]) -> (inverses, status [...]), by Gauss-Jordan elimination with row
// pivots. A status is 0, or else the first column, counted from 1, whose pivot is zero.
#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/core/operator.h"
#include "kernels/core/strided_copy.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels {
namespace {

// Columns are eliminated this many at a time, so that most of the work is one matrix product.
constexpr int64_t kBlock = 2 * kPanelWidth;

// target[n, columns] += factors[n, depth] @ rows[depth, columns]. The rows of `target` and
// `factors` lie n apart, and those of `rows` lie `stride` apart.
void add_product(float* target, const float* factors, const float* rows, int64_t stride, int64_t n,
                 int64_t depth, int64_t columns) {
  multiply({.rows = n,
            .columns = columns,
            .depth = depth,
            .a = {factors, n},
            .b = {rows, stride},
            .c = target,
            .c_stride = n,
            .addend = target,
            .addend_stride = n});
}

template <class T>
void add_multiple(T* __restrict target, T factor, const T* __restrict row, int64_t count) {
  int64_t j = 0;
  // A fixed count is what the compiler vectorizes at -O2.
  for (; j + 8 <= count; j += 8) {
    for (int lane = 0; lane < 8; ++lane) target[j + lane] += factor * row[j + lane];
  }
  for (; j < count; ++j) target[j] += factor * row[j];
}

void add_product(double* target, const double* factors, const double* rows, int64_t stride,
                 int64_t n, int64_t depth, int64_t columns) {
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t k = 0; k < depth; ++k) {
      add_multiple(target + i * n, factors[i * n + k], rows + k * stride, columns);
    }
  }
}

template <class T>
struct Elimination {
  T* matrix;
  int64_t n;
  int64_t* pivots;  // [n]
  T* block_rows;    // [kBlock, n rounded up to whole panels]
  int32_t status = 0;

  T* row(int64_t i) const { return matrix + i * n; }

  // Eliminates column k, touching only the columns of its block, apart from the exchange of rows.
  void eliminate(int64_t k, int64_t begin, int64_t width) {
    int64_t best = k;
    for (int64_t i = k + 1; i < n; ++i) {
      if (std::abs(row(i)[k]) > std::abs(row(best)[k])) best = i;
    }
    pivots[k] = best;
    if (best != k) std::swap_ranges(row(k), row(k) + n, row(best));
    const T pivot = std::exchange(row(k)[k], 1);
    if (pivot == 0 && status == 0) status = static_cast<int32_t>(k + 1);
    for (int64_t j = begin; j < begin + width; ++j) row(k)[j] /= pivot;
    for (int64_t i = 0; i < n; ++i) {
      if (i == k) continue;
      const T factor = std::exchange(row(i)[k], 0);
      add_multiple(row(i) + begin, -factor, row(k) + begin, width);
    }
  }

  // The block's columns now hold its row operations, as a matrix. This applies them to others.
  void apply_block(int64_t begin, int64_t width, int64_t first, int64_t columns) const {
    if (columns == 0) return;
    const int64_t stride = round_up(columns, kPanelWidth);
    for (int64_t k = 0; k < width; ++k) {
      T* source = row(begin + k) + first;
      T* copy = block_rows + k * stride;
      std::fill(std::copy_n(source, columns, copy), copy + stride, 0);
      std::fill_n(source, columns, 0);
    }
    add_product(matrix + first, matrix + begin, block_rows, stride, n, width, columns);
  }

  int32_t invert() {
    for (int64_t begin = 0; begin < n; begin += kBlock) {
      const int64_t width = std::min(kBlock, n - begin);
      for (int64_t k = begin; k < begin + width; ++k) eliminate(k, begin, width);
      apply_block(begin, width, 0, begin);
      apply_block(begin, width, begin + width, n - begin - width);
    }
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t k = n - 1; k >= 0; --k) std::swap(row(i)[k], row(i)[pivots[k]]);
    }
    return status;
  }
};

template <class T>
void invert_all(Context& context, const Tensor& matrices, const Tensor& status) {
  const int64_t n = matrices.shape[-1];
  const int64_t block = kBlock * round_up(n, kPanelWidth);
  auto* pivots = context.scratch<int64_t>(context.workers() * n);
  auto* rows = context.scratch<T>(context.workers() * block);
  context.parallel_ranges(status.numel(), 8 * n * n, [&](int64_t begin, int64_t end, int worker) {
    for (int64_t m = begin; m < end; ++m) {
      Elimination<T> elimination{matrices.as<T>() + m * n * n, n, pivots + worker * n,
                                 rows + worker * block};
      status.as<int32_t>()[m] = elimination.invert();
    }
  });
}

class Inverse final : public Kernel {
 public:
  explicit Inverse(const AttributeReader& /*attributes*/) {}

  void run(Context& context) const override {
    const Tensor& input = context.input(0);
    require(input.dtype == DType::float32 || input.dtype == DType::float64,
            "the matrices must be float32 or float64, not ", input.dtype);
    require(input.rank() >= 2 && input.shape[-1] == input.shape[-2],
            "the matrices must be square, and their shape is ", input.shape);
    const Dims batch(std::span(input.shape.begin(), input.shape.end() - 2));
    const Tensor inverses = context.output(0, input.dtype, input.shape);
    const Tensor status = context.output(1, DType::int32, batch);
    if (input.numel() == 0) {
      std::fill_n(status.as<int32_t>(), status.numel(), 0);
      return;
    }
    copy(context, input, inverses);
    if (input.dtype == DType::float32) {
      invert_all<float>(context, inverses, status);
    } else {
      invert_all<double>(context, inverses, status);
    }
  }
};

const Register<Inverse> kInverse("Inverse");

}  // namespace
}  // namespace ortbridge::kernels
