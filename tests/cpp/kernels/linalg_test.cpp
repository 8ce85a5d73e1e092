#include <gtest/gtest.h>

#include <cmath>

#include "kernel_harness.h"
#include "kernels/linalg/batch.h"

namespace ortbridge::testing {
namespace {

using kernels::linalg::Batch;
using kernels::linalg::Matrix;

// The kernels write each matrix transposed.
Array upright(const Array& output) { return output.permuted({0, 2, 1}); }
Matrix last(const Array& batch) { return Batch(batch, 2).read(batch.shape[0] - 1); }

Matrix operator*(const Matrix& a, const Matrix& b) {
  Matrix result(a.rows(), b.columns());
  for (int64_t j = 0; j < b.columns(); ++j) {
    for (int64_t k = 0; k < b.rows(); ++k) {
      kernels::linalg::add_scaled(result.column(j), a.column(k), b(k, j), a.rows());
    }
  }
  return result;
}

void expect_near(const Matrix& actual, const Matrix& expected) {
  ASSERT_EQ(actual.rows(), expected.rows());
  ASSERT_EQ(actual.columns(), expected.columns());
  for (size_t i = 0; i < actual.values().size(); ++i) {
    EXPECT_NEAR(actual.values()[i], expected.values()[i], 1e-4) << "at " << i;
  }
}

Array matrix(int64_t rows, int64_t columns, const std::vector<float>& values) {
  return Array::of(DType::float32, {1, rows, columns}, values);
}

TEST(Linalg, LuFactorsSolveASystem) {
  const Array a = upright(Array::random({2, 7, 7}, 1));
  const Array b = Array::random({2, 7, 3}, 2);
  const auto factors = run_kernel("LuFactor", {}, {a}, 3);
  const Array lu = upright(factors[0]);
  Array x = upright(run_kernel("SwapRows", {}, {b, factors[1]})[0]);
  x = upright(run_kernel("SolveTriangular", {{"unit", int64_t{1}}}, {lu, x})[0]);
  x = upright(run_kernel("SolveTriangular", {{"upper", int64_t{1}}}, {lu, x})[0]);
  expect_near(last(a) * last(x), last(b));
  EXPECT_EQ(factors[2].at<int32_t>({1}), 0);
  const auto forms = run_kernel("Determinant", {}, {lu, factors[1]}, 3);
  EXPECT_NEAR(forms[1].at({1}) * std::exp(forms[2].at({1})) / forms[0].at({1}), 1, 1e-5);
}

TEST(Linalg, InfoNamesTheFirstBadPivot) {
  const Array singular = matrix(2, 2, {1, 2, 2, 4});
  EXPECT_EQ(run_kernel("LuFactor", {}, {singular}, 3)[2].at<int32_t>({0}), 2);
  EXPECT_EQ(run_kernel("Cholesky", {}, {singular}, 2)[1].at<int32_t>({0}), 2);
}

TEST(Linalg, CholeskyReadsTheLowerTriangle) {
  const auto out = run_kernel("Cholesky", {}, {matrix(2, 2, {4, 99, 2, 10})}, 2);
  expect_near(last(upright(out[0])), last(matrix(2, 2, {2, 0, 1, 3})));
}

TEST(Linalg, ReflectorsMakeAMatrixTriangular) {
  const Array a = Array::random({2, 6, 4}, 3);
  const auto qr = run_kernel("Reflectors", {}, {a}, 2);
  Matrix r = last(upright(qr[0]));
  for (int64_t j = 0; j < 4; ++j) std::fill(&r(j + 1, j), r.column(j + 1), 0.0);
  const auto out = run_kernel("Reflect", {{"transpose", int64_t{1}}}, {upright(qr[0]), qr[1], a});
  expect_near(last(upright(out[0])), r);
}

TEST(Linalg, AComplexElementIsTwoRows) {
  // The column (1, 3 + 4i).
  const Array column = matrix(4, 1, {1, 0, 3, 4});
  const AttributeMap complex{{"complex", int64_t{1}}};
  const auto lu = run_kernel("LuFactor", complex, {column}, 3);
  expect_near(last(upright(lu[0])), last(matrix(4, 1, {3, 4, 0.12F, -0.16F})));
  EXPECT_EQ(lu[1].at<int32_t>({0, 0}), 2);
  const auto qr = run_kernel("Reflectors", complex, {column}, 2);
  const Array r = matrix(4, 1, {-std::sqrt(26.F), 0, 0, 0});
  expect_near(last(upright(run_kernel("Reflect", complex, {upright(qr[0]), qr[1], r})[0])),
              last(column));
  EXPECT_THROW(run_kernel("LuFactor", complex, {column.narrowed(1, 0, 3)}, 3),
               std::invalid_argument);
}

TEST(Linalg, SingularValuesRebuildTheMatrix) {
  for (const Dims& shape : {Dims{2, 6, 4}, Dims{2, 3, 5}}) {
    const Array a = Array::random(shape, 4);
    const auto svd = run_kernel("SingularValues", {}, {a}, 3);
    Matrix scaled = last(upright(svd[1]));
    for (int64_t j = 0; j < scaled.columns(); ++j) {
      for (int64_t i = 0; i < scaled.rows(); ++i) scaled(i, j) *= svd[0].at({1, j});
    }
    expect_near(scaled * last(svd[2]), last(a));
    EXPECT_GT(svd[0].at({1, 0}), svd[0].at({1, 1}));
  }
}

TEST(Linalg, EigenvaluesAscend) {
  const Array values = run_kernel("SymmetricEigenvalues", {}, {matrix(2, 2, {2, 99, 1, 2})})[0];
  EXPECT_FLOAT_EQ(values.at({0, 0}), 1);
  EXPECT_FLOAT_EQ(values.at({0, 1}), 3);
}

TEST(Linalg, TheExponentialOfASkewMatrixIsARotation) {
  const float c = std::cos(9.F), s = std::sin(9.F);
  const Array out = run_kernel("MatrixExp", {}, {matrix(2, 2, {0, -9, 9, 0})})[0];
  expect_near(last(upright(out)), last(matrix(2, 2, {c, -s, s, c})));
}

TEST(Linalg, RefusesOperandsThatDoNotFit) {
  const Array a = Array::random({2, 3, 3}, 5);
  const Array pivots = Array::of<int32_t>(DType::int32, {2, 1}, {1, 4});
  EXPECT_THROW(run_kernel("SwapRows", {}, {a, pivots}), std::invalid_argument);
  EXPECT_THROW(run_kernel("SingularValues", {}, {Array::random({0, int64_t{1} << 45}, 7)}),
               std::invalid_argument);
  EXPECT_THROW(run_kernel("Cholesky", {}, {a.narrowed(1, 0, 2)}, 2), std::invalid_argument);
  EXPECT_THROW(run_kernel("SolveTriangular", {}, {a, a.narrowed(0, 0, 1)}), std::invalid_argument);
  EXPECT_THROW(run_kernel("Reflect", {}, {a, Array::random({2, 4}, 6), a}), std::invalid_argument);
}

}  // namespace
}  // namespace ortbridge::testing
