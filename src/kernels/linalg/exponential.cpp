// The matrix exponential: Taylor's series of A / 2^s, squared s times.
#include <cmath>
#include <limits>

#include "kernels/linalg/batch.h"

namespace ortbridge::kernels::linalg {
namespace {

// For a norm below 1, the first term left out is below 1 / 19!, which is 8e-18.
constexpr int kDegree = 18;

Matrix exponential(Matrix a) {
  double norm = 0;
  for (int64_t j = 0; j < a.columns(); ++j) {
    double sum = 0;
    for (int64_t i = 0; i < a.rows(); ++i) sum += std::abs(a(i, j));
    norm = std::max(norm, sum);
  }
  if (a.rows() == 1) {
    a(0, 0) = std::exp(a(0, 0));
    return a;
  }
  if (!a.is_finite() || std::isinf(norm)) {
    for (double& x : a.values()) x = std::numeric_limits<double>::quiet_NaN();
    return a;
  }
  const int squarings = norm < 1 ? 0 : std::ilogb(norm) + 1;
  for (double& x : a.values()) x = std::scalbn(x, -squarings);
  Matrix sum = Matrix::identity(a.rows());
  for (int k = kDegree; k > 0; --k) {
    sum = a * sum;
    for (double& x : sum.values()) x /= k;
    for (int64_t i = 0; i < a.rows(); ++i) sum(i, i) += 1;
  }
  for (int step = 0; step < squarings; ++step) sum = sum * sum;
  return sum;
}

class MatrixExp : public Kernel {
 public:
  explicit MatrixExp(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch a = Batch(context.input(0), 2).square();
    const Batch out = a.output(context, 0, a.dtype(), {a.rows(), a.rows()});
    a.for_each(context, [&](int64_t index) { out.write(index, exponential(a.read(index))); });
  }
};

const Register<MatrixExp> kMatrixExp("MatrixExp");

}  // namespace
}  // namespace ortbridge::kernels::linalg
