#include "kernels/linalg/batch.h"

#include <cmath>
#include <utility>

namespace ortbridge::kernels::linalg {

Matrix Matrix::identity(int64_t size) {
  Matrix result(size, size);
  for (int64_t i = 0; i < size; ++i) result(i, i) = 1;
  return result;
}

Matrix Matrix::transposed() const {
  Matrix result(columns_, rows_);
  for (int64_t j = 0; j < columns_; ++j) {
    for (int64_t i = 0; i < rows_; ++i) result(j, i) = (*this)(i, j);
  }
  return result;
}

bool Matrix::is_finite() const {
  return std::all_of(values_.begin(), values_.end(), [](double x) { return std::isfinite(x); });
}

Matrix operator*(const Matrix& a, const Matrix& b) {
  Matrix result(a.rows(), b.columns());
  for (int64_t j = 0; j < b.columns(); ++j) {
    for (int64_t k = 0; k < b.rows(); ++k) {
      add_scaled(result.column(j), a.column(k), b(k, j), a.rows());
    }
  }
  return result;
}

// Both loops are unrolled so that the compiler can use the baseline vector instructions.
void add_scaled(double* __restrict y, const double* __restrict x, double scale, int64_t count) {
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int lane = 0; lane < 4; ++lane) y[i + lane] += scale * x[i + lane];
  }
  for (; i < count; ++i) y[i] += scale * x[i];
}

double dot(const double* x, const double* y, int64_t count) {
  double sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += x[i + lane] * y[i + lane];
  }
  for (; i < count; ++i) sums[0] += x[i] * y[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

Batch::Batch(const Tensor& tensor, int item_rank) : tensor_(tensor) {
  require(dtype() == DType::float32 || dtype() == DType::float64 || dtype() == DType::int32,
          "operands must be float32, float64 or int32, not ", dtype());
  require(tensor.rank() >= item_rank, "an operand needs at least ", item_rank,
          " dimensions, but its shape is ", tensor.shape);
  const int first = tensor.rank() - item_rank;
  for (int d = 0; d < first; ++d) shape_.push_back(tensor.shape[d]);
  if (item_rank >= 1) {
    rows_ = tensor.shape[first];
    row_stride_ = tensor.strides[first];
  }
  if (item_rank == 2) {
    columns_ = tensor.shape[-1];
    column_stride_ = tensor.strides[-1];
  }
  // Loops run along the other side of an empty matrix, and no memory bounds that.
  constexpr int64_t kMostEmptyLines = 1 << 24;
  require(std::min(rows_, columns_) > 0 ||
              Dims{shape_.product(), std::max(rows_, columns_)}.product() <= kMostEmptyLines,
          "empty matrices may have at most ", kMostEmptyLines, " rows or columns in all, not ",
          tensor.shape);
}

template <class Visit>
void Batch::visit(int64_t index, Visit each) const {
  int64_t offset = 0;
  for (int d = shape_.size() - 1; d >= 0; --d) {
    offset += index % shape_[d] * tensor_.strides[d];
    index /= shape_[d];
  }
  auto walk = [&](auto* data) {
    for (int64_t j = 0; j < columns_; ++j) {
      for (int64_t i = 0; i < rows_; ++i) {
        each(data[offset + i * row_stride_ + j * column_stride_], i, j);
      }
    }
  };
  if (dtype() == DType::float32) {
    walk(tensor_.as<float>());
  } else if (dtype() == DType::float64) {
    walk(tensor_.as<double>());
  } else {
    walk(tensor_.as<int32_t>());
  }
}

Matrix Batch::read(int64_t index) const {
  Matrix item(rows_, columns_);
  visit(index, [&](auto element, int64_t i, int64_t j) { item(i, j) = element; });
  return item;
}

void Batch::write(int64_t index, const Matrix& item) const {
  visit(index, [&](auto& element, int64_t i, int64_t j) { element = item(i, j); });
}

void Batch::write(int64_t index, double number) const {
  visit(index, [&](auto& element, int64_t, int64_t) { element = number; });
}

const Batch& Batch::square() const {
  require(rows_ == columns_, "the matrices must be square, not ", rows_, " by ", columns_);
  return *this;
}

const Batch& Batch::alongside(const Batch& other) const {
  require(shape_ == other.shape_, "the operands must have the same batch dimensions, not ", shape_,
          " and ", other.shape_);
  return *this;
}

Batch Batch::output(Context& context, int i, DType dtype, const Dims& item) const {
  Dims shape = shape_;
  for (int d = item.size() - 1; d >= 0; --d) shape.push_back(item[d]);
  Tensor tensor = context.output(i, dtype, shape);
  if (item.size() == 2) {
    std::swap(tensor.shape[-1], tensor.shape[-2]);
    std::swap(tensor.strides[-1], tensor.strides[-2]);
  }
  return {tensor, item.size()};
}

void Batch::for_each(Context& context, const std::function<void(int64_t)>& body) const {
  // Empty items take no memory, so nothing else bounds their number.
  constexpr int64_t kMostEmptyItems = 1 << 20;
  require((rows_ > 0 && columns_ > 0) || shape_.product() <= kMostEmptyItems,
          "a batch may hold at most ", kMostEmptyItems, " empty matrices, not ", shape_);
  const int64_t cost = Dims{rows_ + 1, columns_ + 1, std::min(rows_, columns_) + 1}.product();
  context.parallel_ranges(shape_.product(), cost, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

}  // namespace ortbridge::kernels::linalg
