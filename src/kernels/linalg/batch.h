// Small dense matrices, one task each. The arithmetic is in float64 whatever the operands' dtype,
// and memory is column-major, as in the results of PyTorch's linear algebra.
#pragma once

#include <complex>
#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/core/operator.h"

namespace ortbridge::kernels::linalg {

class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : rows_(rows), columns_(columns), values_(Dims{rows, columns}.product()) {}

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  double& operator()(int64_t i, int64_t j) { return values_[j * rows_ + i]; }
  double operator()(int64_t i, int64_t j) const { return values_[j * rows_ + i]; }
  double* column(int64_t j) { return values_.data() + j * rows_; }
  const double* column(int64_t j) const { return values_.data() + j * rows_; }
  std::vector<double>& values() { return values_; }
  const std::vector<double>& values() const { return values_; }
  bool is_finite() const;

 private:
  int64_t rows_;
  int64_t columns_;
  std::vector<double> values_;
};

using Complex = std::complex<double>;

// The elements of a matrix or vector. A complex one has twice the rows: each real part, and below
// it the imaginary one.
template <class S>
struct Elements {
  static constexpr int64_t kParts = std::is_same_v<S, Complex> ? 2 : 1;
  explicit Elements(Matrix& matrix)
      : data(reinterpret_cast<S*>(matrix.column(0))),
        rows(matrix.rows() / kParts),
        columns(matrix.columns()) {}
  S& operator()(int64_t i, int64_t j) const { return data[j * rows + i]; }
  S* column(int64_t j) const { return data + j * rows; }

  S* data;
  int64_t rows, columns;
};

// How many rows each element takes, by the attribute `complex`.
inline int64_t parts_of(const AttributeReader& attributes) {
  return attributes.integer("complex").value_or(0) != 0 ? 2 : 1;
}

inline double conjugate(double x) { return x; }
inline Complex conjugate(Complex z) { return std::conj(z); }

// Both loops are unrolled so that the compiler can use the baseline vector instructions.
template <class S>
void add_scaled(S* __restrict y, const S* __restrict x, S scale, int64_t count) {
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int lane = 0; lane < 4; ++lane) y[i + lane] += scale * x[i + lane];
  }
  for (; i < count; ++i) y[i] += scale * x[i];
}

template <class S>
S dot(const S* x, const S* y, int64_t count) {
  S sums[4] = {};
  int64_t i = 0;
  for (; i + 4 <= count; i += 4) {
    for (int lane = 0; lane < 4; ++lane) sums[lane] += conjugate(x[i + lane]) * y[i + lane];
  }
  for (; i < count; ++i) sums[0] += conjugate(x[i]) * y[i];
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// A float32, float64 or int32 tensor seen as a batch of matrices, vectors or numbers.
class Batch {
 public:
  Batch(const Tensor& tensor, int item_rank);

  DType dtype() const { return tensor_.dtype; }
  const Dims& shape() const { return shape_; }
  // A vector is one column.
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  // Throws unless the rows make whole elements of so many `parts`.
  int64_t elements(int64_t parts) const;
  Matrix read(int64_t index) const;
  void write(int64_t index, const Matrix& item) const;
  void write(int64_t index, double number) const;

  // Throws unless the items are square.
  const Batch& square() const;
  // Throws unless `other` has the same batch dimensions.
  const Batch& alongside(const Batch& other) const;
  // Output `i`, with the same batch dimensions. Matrices come out with their last two axes swapped,
  // so that a Transpose gives them eager's strides.
  Batch output(Context& context, int i, DType dtype, const Dims& item) const;
  void for_each(Context& context, const std::function<void(int64_t)>& body) const;

 private:
  template <class Visit>
  void visit(int64_t index, Visit each) const;

  Tensor tensor_;
  Dims shape_;
  int64_t rows_ = 1;
  int64_t columns_ = 1;
  int64_t row_stride_ = 0;
  int64_t column_stride_ = 0;
};

}  // namespace ortbridge::kernels::linalg
