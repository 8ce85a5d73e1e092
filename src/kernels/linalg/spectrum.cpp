// Singular values and eigenvalues by Jacobi's rotations. The signs of the vectors are not those
// that LAPACK picks, so the lowerings use them only where the signs cancel.
#include <cmath>
#include <limits>

#include "kernels/linalg/batch.h"

namespace ortbridge::kernels::linalg {
namespace {

constexpr const char* kNotFinite = "torch.linalg: the matrix holds NaN or an infinity";
constexpr int kMaxSweeps = 60;
constexpr double kEpsilon = std::numeric_limits<double>::epsilon();

struct Rotation {
  // The one that makes [[a, b], [b, c]] diagonal.
  Rotation(double a, double b, double c) {
    const double cotangent = (c - a) / (2 * b);
    const double tangent = 1 / (cotangent + std::copysign(std::hypot(1, cotangent), cotangent));
    cosine = 1 / std::hypot(1, tangent);
    sine = tangent * cosine;
  }
  void turn(double& x, double& y) const {
    const double old = x;
    x = cosine * old - sine * y;
    y = sine * old + cosine * y;
  }
  void turn_columns(Matrix& m, int64_t p, int64_t q) const {
    for (int64_t i = 0; i < m.rows(); ++i) turn(m(i, p), m(i, q));
  }
  double cosine;
  double sine;
};

// Visits all pairs of `count` columns until `rotate` finds nothing to do for any.
void sweep(int64_t count, const std::function<bool(int64_t, int64_t)>& rotate) {
  bool changed = true;
  for (int round = 0; changed && round < kMaxSweeps; ++round) {
    changed = false;
    for (int64_t p = 0; p < count; ++p) {
      for (int64_t q = p + 1; q < count; ++q) changed |= rotate(p, q);
    }
  }
}

// Divides by a power of two that keeps sums of squares in range, and returns its exponent.
int normalize(Matrix& a) {
  double largest = 0;
  for (double x : a.values()) largest = std::max(largest, std::abs(x));
  const int exponent = largest == 0 ? 0 : std::ilogb(largest);
  for (double& x : a.values()) x = std::scalbn(x, -exponent);
  return exponent;
}

// Sorts `keys`, and the columns of the other matrices with them.
void sort_columns(Matrix& keys, bool descending, std::initializer_list<Matrix*> others) {
  double* first = keys.column(0);
  for (int64_t p = 0; p < keys.rows(); ++p) {
    const auto [least, most] = std::minmax_element(first + p, first + keys.rows());
    const int64_t q = (descending ? most : least) - first;
    if (q == p) continue;
    std::swap(first[p], first[q]);
    for (Matrix* m : others) std::swap_ranges(m->column(p), m->column(p + 1), m->column(q));
  }
}

// A -> S in descending order and, if asked for, the U and V of A = U diag(S) V'. The vectors on
// the longer side are 0 where S is.
class SingularValues : public Kernel {
 public:
  explicit SingularValues(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch a(context.input(0), 2);
    const int64_t k = std::min(a.rows(), a.columns());
    const bool wide = a.rows() < a.columns();
    const Batch values = a.output(context, 0, a.dtype(), {k});
    std::vector<Batch> sides;
    if (context.output_count() > 1) {
      require(context.output_count() == 3, "there must be 1 or 3 outputs");
      sides.push_back(a.output(context, 1, a.dtype(), {a.rows(), k}));
      sides.push_back(a.output(context, 2, a.dtype(), {a.columns(), k}));
    }
    a.for_each(context, [&](int64_t index) {
      Matrix u = wide ? a.read(index).transposed() : a.read(index);
      if (!u.is_finite()) {
        // As in eager, only NaN is an error. An infinity makes every result NaN.
        for (double& x : u.values()) {
          if (std::isnan(x)) throw BadMatrix(kNotFinite);
          x = std::numeric_limits<double>::quiet_NaN();
        }
      }
      Matrix v = sides.empty() ? Matrix(0, k) : Matrix::identity(k);
      values.write(index, decompose(u, v));
      if (sides.empty()) return;
      sides[0].write(index, wide ? v : u);
      sides[1].write(index, wide ? u : v);
    });
  }

 private:
  static Matrix decompose(Matrix& u, Matrix& v) {
    const int exponent = normalize(u);
    auto inner = [&](int64_t p, int64_t q) { return dot(u.column(p), u.column(q), u.rows()); };
    sweep(u.columns(), [&](int64_t p, int64_t q) {
      const double a = inner(p, p), b = inner(p, q), c = inner(q, q);
      if (!(std::abs(b) > kEpsilon * std::sqrt(a * c * u.rows())) || a * c == 0) return false;
      const Rotation rotation(a, b, c);
      rotation.turn_columns(u, p, q);
      rotation.turn_columns(v, p, q);
      return true;
    });
    Matrix s(u.columns(), 1);
    for (int64_t p = 0; p < u.columns(); ++p) {
      const double length = std::sqrt(inner(p, p));
      for (int64_t i = 0; i < u.rows() && length > 0; ++i) u(i, p) /= length;
      s(p, 0) = std::scalbn(length, exponent);
    }
    sort_columns(s, true, {&u, &v});
    return s;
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
    a.for_each(context, [&](int64_t index) {
      Matrix v = vectors ? Matrix::identity(a.rows()) : Matrix(0, a.rows());
      values.write(index, eigenvalues(a.read(index), v));
      if (vectors) vectors->write(index, v);
    });
  }

 private:
  static Matrix eigenvalues(Matrix a, Matrix& v) {
    const int64_t n = a.rows();
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = 0; i < j; ++i) a(i, j) = a(j, i);
    }
    if (!a.is_finite()) throw BadMatrix(kNotFinite);
    const int exponent = normalize(a);
    sweep(n, [&](int64_t p, int64_t q) {
      if (std::abs(a(p, q)) <= kEpsilon / n) return false;
      const Rotation rotation(a(p, p), a(p, q), a(q, q));
      rotation.turn_columns(a, p, q);
      rotation.turn_columns(v, p, q);
      for (int64_t j = 0; j < n; ++j) rotation.turn(a(p, j), a(q, j));
      a(p, q) = a(q, p) = 0;
      return true;
    });
    Matrix result(n, 1);
    for (int64_t i = 0; i < n; ++i) result(i, 0) = std::scalbn(a(i, i), exponent);
    sort_columns(result, false, {&v});
    return result;
  }
};

const Register<SingularValues> kSingularValues("SingularValues");
const Register<SymmetricEigenvalues> kSymmetricEigenvalues("SymmetricEigenvalues");

}  // namespace
}  // namespace ortbridge::kernels::linalg
