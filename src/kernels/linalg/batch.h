// Small dense matrices, one task each. The arithmetic is in float64 whatever the operands' dtype,
// and memory is column-major, as in the results of PyTorch's linear algebra.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "kernels/core/operator.h"

namespace ortbridge::kernels::linalg {

class Matrix {
 public:
  Matrix(int64_t rows, int64_t columns)
      : rows_(rows), columns_(columns), values_(Dims{rows, columns}.product()) {}
  static Matrix identity(int64_t size);

  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
  double& operator()(int64_t i, int64_t j) { return values_[j * rows_ + i]; }
  double operator()(int64_t i, int64_t j) const { return values_[j * rows_ + i]; }
  double* column(int64_t j) { return values_.data() + j * rows_; }
  const double* column(int64_t j) const { return values_.data() + j * rows_; }
  std::vector<double>& values() { return values_; }
  const std::vector<double>& values() const { return values_; }
  Matrix transposed() const;
  bool is_finite() const;

 private:
  int64_t rows_;
  int64_t columns_;
  std::vector<double> values_;
};

Matrix operator*(const Matrix& a, const Matrix& b);
// y += scale * x
void add_scaled(double* y, const double* x, double scale, int64_t count);
double dot(const double* x, const double* y, int64_t count);

// A float32, float64 or int32 tensor seen as a batch of matrices, vectors or numbers.
class Batch {
 public:
  Batch(const Tensor& tensor, int item_rank);

  DType dtype() const { return tensor_.dtype; }
  const Dims& shape() const { return shape_; }
  // A vector is one column.
  int64_t rows() const { return rows_; }
  int64_t columns() const { return columns_; }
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
