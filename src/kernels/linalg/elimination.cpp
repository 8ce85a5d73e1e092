// LU and Cholesky factors, and the solutions of triangular systems. Pivots and `info` count from 1,
// as in LAPACK.
#include <cmath>
#include <utility>

#include "kernels/linalg/batch.h"

namespace ortbridge::kernels::linalg {
namespace {

template <class S>
void swap_rows(Elements<S> a, int64_t first, int64_t second) {
  for (int64_t j = 0; j < a.columns; ++j) std::swap(a(first, j), a(second, j));
}

// A -> LU, pivots, info
class LuFactor : public Kernel {
 public:
  explicit LuFactor(const AttributeReader& attributes) : parts_(parts_of(attributes)) {}

  void run(Context& context) const override {
    const Batch a(context.input(0), 2);
    const int64_t steps = std::min(a.elements(parts_), a.columns());
    const Batch lu = a.output(context, 0, a.dtype(), {a.rows(), a.columns()});
    const Batch pivots = a.output(context, 1, DType::int32, {steps});
    const Batch info = a.output(context, 2, DType::int32, {});
    a.for_each(context, [&](int64_t index) {
      Matrix item = a.read(index);
      Matrix swaps(steps, 1);
      info.write(index, parts_ == 1 ? factor(Elements<double>(item), swaps)
                                    : factor(Elements<Complex>(item), swaps));
      lu.write(index, item);
      pivots.write(index, swaps);
    });
  }

 private:
  template <class S>
  static int64_t factor(Elements<S> a, Matrix& swaps) {
    // LAPACK's measure of a pivot.
    const auto size = [](S x) { return std::abs(std::real(x)) + std::abs(std::imag(x)); };
    int64_t first_zero = 0;
    for (int64_t k = 0; k < swaps.rows(); ++k) {
      int64_t pivot = k;
      for (int64_t i = k + 1; i < a.rows; ++i) {
        if (size(a(i, k)) > size(a(pivot, k))) pivot = i;
      }
      swaps(k, 0) = pivot + 1;
      if (a(pivot, k) != S(0)) {
        swap_rows(a, k, pivot);
        for (int64_t i = k + 1; i < a.rows; ++i) a(i, k) /= a(k, k);
      } else if (first_zero == 0) {
        first_zero = k + 1;
      }
      for (int64_t j = k + 1; j < a.columns; ++j) {
        add_scaled(a.column(j) + k + 1, a.column(k) + k + 1, -a(k, j), a.rows - k - 1);
      }
    }
    return first_zero;
  }

  int64_t parts_;
};

// LU, pivots -> the determinant, its sign, the logarithm of its magnitude
class Determinant : public Kernel {
 public:
  explicit Determinant(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch lu = Batch(context.input(0), 2).square();
    const Batch pivots = Batch(context.input(1, DType::int32), 1).alongside(lu);
    require(pivots.rows() == lu.rows(), "there must be ", lu.rows(), " pivots, not ",
            pivots.rows());
    const Batch products = lu.output(context, 0, lu.dtype(), {});
    const Batch signs = lu.output(context, 1, lu.dtype(), {});
    const Batch logarithms = lu.output(context, 2, lu.dtype(), {});
    lu.for_each(context, [&](int64_t index) {
      const Matrix item = lu.read(index);
      const Matrix swaps = pivots.read(index);
      double product = 1, sign = 1, logarithm = 0;
      for (int64_t k = 0; k < item.rows(); ++k) {
        const double factor = swaps(k, 0) == k + 1 ? item(k, k) : -item(k, k);
        product *= factor;
        sign *= (factor > 0) - (factor < 0);
        logarithm += std::log(std::abs(factor));
      }
      products.write(index, product);
      signs.write(index, sign);
      logarithms.write(index, logarithm);
    });
  }
};

// B, pivots -> B with the pivots' swaps of rows done or, with `undo`, undone
class SwapRows : public Kernel {
 public:
  explicit SwapRows(const AttributeReader& attributes)
      : undo_(attributes.integer("undo").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Batch b(context.input(0), 2);
    const Batch pivots = Batch(context.input(1, DType::int32), 1).alongside(b);
    const int64_t steps = pivots.rows();
    require(steps <= b.rows(), "there are ", steps, " pivots for ", b.rows(), " rows");
    const Batch out = b.output(context, 0, b.dtype(), {b.rows(), b.columns()});
    b.for_each(context, [&](int64_t index) {
      Matrix item = b.read(index);
      const Matrix swaps = pivots.read(index);
      for (int64_t step = 0; step < steps; ++step) {
        const int64_t k = undo_ ? steps - 1 - step : step;
        const auto pivot = static_cast<int64_t>(swaps(k, 0));
        require(pivot >= 1 && pivot <= b.rows(), "pivots must be from 1 to ", b.rows(), ", not ",
                pivot);
        swap_rows(Elements<double>(item), k, pivot - 1);
      }
      out.write(index, item);
    });
  }

 private:
  bool undo_;
};

// A -> L, info. Only the lower triangle of A is read.
class Cholesky : public Kernel {
 public:
  explicit Cholesky(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch a = Batch(context.input(0), 2).square();
    const Batch lower = a.output(context, 0, a.dtype(), {a.rows(), a.rows()});
    const Batch info = a.output(context, 1, DType::int32, {});
    a.for_each(context, [&](int64_t index) {
      Matrix item = a.read(index);
      for (int64_t j = 0; j < item.columns(); ++j) std::fill_n(item.column(j), j, 0.0);
      info.write(index, factor(item));
      lower.write(index, item);
    });
  }

 private:
  static int64_t factor(Matrix& a) {
    const int64_t n = a.rows();
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t k = 0; k < j; ++k) add_scaled(&a(j, j), &a(j, k), -a(j, k), n - j);
      if (!(a(j, j) > 0)) return j + 1;
      a(j, j) = std::sqrt(a(j, j));
      for (int64_t i = j + 1; i < n; ++i) a(i, j) /= a(j, j);
    }
    return 0;
  }
};

// A, B -> the X of A X = B. Only one triangle of A is read, and with `unit` not its diagonal.
class SolveTriangular : public Kernel {
 public:
  explicit SolveTriangular(const AttributeReader& attributes)
      : upper_(attributes.integer("upper").value_or(0) != 0),
        unit_(attributes.integer("unit").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Batch a = Batch(context.input(0), 2).square();
    const Batch b = Batch(context.input(1, a.dtype()), 2).alongside(a);
    require(b.rows() == a.rows(), "B must have ", a.rows(), " rows, not ", b.rows());
    const Batch x = a.output(context, 0, a.dtype(), {b.rows(), b.columns()});
    a.for_each(context, [&](int64_t index) {
      const Matrix triangle = a.read(index);
      Matrix item = b.read(index);
      for (int64_t j = 0; j < item.columns(); ++j) solve(triangle, item.column(j));
      x.write(index, item);
    });
  }

 private:
  void solve(const Matrix& a, double* x) const {
    const int64_t n = a.rows();
    for (int64_t step = 0; step < n; ++step) {
      const int64_t k = upper_ ? n - 1 - step : step;
      if (!unit_) x[k] /= a(k, k);
      const int64_t first = upper_ ? 0 : k + 1;
      add_scaled(x + first, a.column(k) + first, -x[k], n - 1 - step);
    }
  }

  bool upper_;
  bool unit_;
};

const Register<LuFactor> kLuFactor("LuFactor");
const Register<Determinant> kDeterminant("Determinant");
const Register<SwapRows> kSwapRows("SwapRows");
const Register<Cholesky> kCholesky("Cholesky");
const Register<SolveTriangular> kSolveTriangular("SolveTriangular");

}  // namespace
}  // namespace ortbridge::kernels::linalg
