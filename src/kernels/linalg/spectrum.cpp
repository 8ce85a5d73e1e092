// Singular values, eigenvalues and the exponential, by Eigen. The signs of its vectors are not
// those that LAPACK picks, so the lowerings use them only where the signs cancel.
#include <Eigen/Eigenvalues>
#include <Eigen/SVD>
#include <array>
#include <cmath>
#include <limits>
#include <unsupported/Eigen/MatrixFunctions>

#include "kernels/linalg/batch.h"

namespace ortbridge::kernels::linalg {
namespace {

using Dense = Eigen::MatrixXd;

constexpr const char* kNotFinite = "torch.linalg: the matrix holds NaN or an infinity";

Dense read(const Batch& batch, int64_t index) {
  return Eigen::Map<const Dense>(batch.read(index).column(0), batch.rows(), batch.columns());
}

void write(const Batch& batch, int64_t index, const Dense& item) {
  Matrix copy(item.rows(), item.cols());
  std::copy_n(item.data(), item.size(), copy.column(0));
  batch.write(index, copy);
}

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// S, U, V. float64 has more than twice the digits of float32, so such a matrix may be squared. That
// is ten times as fast as Jacobi's rotations. The vectors on the longer side are 0 where S is.
std::array<Dense, 3> through_its_square(const Dense& a, bool has_sides) {
  if (a.rows() < a.cols()) {
    const auto [s, u, v] = through_its_square(a.transpose(), has_sides);
    return {s, v, u};
  }
  const Eigen::SelfAdjointEigenSolver<Dense> solver(
      Dense(a.transpose()) * a, has_sides ? Eigen::ComputeEigenvectors : Eigen::EigenvaluesOnly);
  const Dense s = solver.eigenvalues().reverse().cwiseMax(0).cwiseSqrt();
  if (!has_sides) return {s};
  const Dense v = solver.eigenvectors().rowwise().reverse();
  Dense u = a * v;
  for (auto column : u.colwise()) column.normalize();
  return {s, u, v};
}

std::array<Dense, 3> by_rotations(const Dense& a) {
  const Eigen::JacobiSVD<Dense, Eigen::ComputeThinU | Eigen::ComputeThinV> svd(a);
  return {svd.singularValues(), svd.matrixU(), svd.matrixV()};
}

// A -> S in descending order and, if asked for, the U and V of A = U diag(S) V'.
class SingularValues : public Kernel {
 public:
  explicit SingularValues(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch a(context.input(0), 2);
    const int64_t k = std::min(a.rows(), a.columns());
    std::vector<Batch> results{a.output(context, 0, a.dtype(), {k})};
    const bool has_sides = context.output_count() > 1;
    if (has_sides) {
      require(context.output_count() == 3, "there must be 1 or 3 outputs");
      results.push_back(a.output(context, 1, a.dtype(), {a.rows(), k}));
      results.push_back(a.output(context, 2, a.dtype(), {a.columns(), k}));
    }
    if (k == 0) return;
    a.for_each(context, [&](int64_t index) {
      const Dense item = read(a, index);
      // As in eager, only NaN is an error. An infinity makes every result NaN.
      if (item.hasNaN()) throw BadMatrix(kNotFinite);
      if (!item.allFinite()) {
        for (const Batch& result : results) result.write(index, kNaN);
        return;
      }
      const auto parts =
          a.dtype() == DType::float32 ? through_its_square(item, has_sides) : by_rotations(item);
      for (size_t i = 0; i < results.size(); ++i) write(results[i], index, parts[i]);
    });
  }
};

// A -> its eigenvalues in ascending order and, if asked for, its eigenvectors. A is symmetric, and
// only its lower triangle is read.
class SymmetricEigenvalues : public Kernel {
 public:
  explicit SymmetricEigenvalues(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch a = Batch(context.input(0), 2).square();
    const Batch values = a.output(context, 0, a.dtype(), {a.rows()});
    std::optional<Batch> vectors;
    if (context.output_count() > 1) vectors = a.output(context, 1, a.dtype(), {a.rows(), a.rows()});
    if (a.rows() == 0) return;
    a.for_each(context, [&](int64_t index) {
      const Dense lower = read(a, index).triangularView<Eigen::Lower>();
      if (!lower.allFinite()) throw BadMatrix(kNotFinite);
      const Eigen::SelfAdjointEigenSolver<Dense> solver(
          lower, vectors ? Eigen::ComputeEigenvectors : Eigen::EigenvaluesOnly);
      if (solver.info() != Eigen::Success) throw BadMatrix("torch.linalg: no convergence");
      write(values, index, solver.eigenvalues());
      if (vectors) write(*vectors, index, solver.eigenvectors());
    });
  }
};

class MatrixExp : public Kernel {
 public:
  explicit MatrixExp(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch a = Batch(context.input(0), 2).square();
    const Batch out = a.output(context, 0, a.dtype(), {a.rows(), a.rows()});
    if (a.rows() == 0) return;
    a.for_each(context, [&](int64_t index) {
      const Dense item = read(a, index);
      if (item.size() == 1) return out.write(index, std::exp(item(0, 0)));
      if (!std::isfinite(item.lpNorm<1>())) return out.write(index, kNaN);
      write(out, index, item.exp());
    });
  }
};

const Register<SingularValues> kSingularValues("SingularValues");
const Register<SymmetricEigenvalues> kSymmetricEigenvalues("SymmetricEigenvalues");
const Register<MatrixExp> kMatrixExp("MatrixExp");

}  // namespace
}  // namespace ortbridge::kernels::linalg
