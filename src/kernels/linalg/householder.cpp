// QR by Householder reflectors, stored and signed as LAPACK does, so that Q and R are eager's.
// Reflector k is I - tau[k] v v', where v is 0 above row k, 1 at it, and column k of A below.
#include <cmath>

#include "kernels/linalg/batch.h"

namespace ortbridge::kernels::linalg {
namespace {

template <class S>
void reflect(Elements<S> reflectors, int64_t k, S tau, S* x) {
  const S* v = reflectors.column(k) + k + 1;
  const int64_t count = reflectors.rows - k - 1;
  const S scale = -tau * (x[k] + dot(v, x + k + 1, count));
  x[k] += scale;
  add_scaled(x + k + 1, v, scale, count);
}

// Scaled, so that the squares neither overflow nor vanish.
template <class S>
double length(const S* x, int64_t count) {
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (std::abs(x[i]) > largest || std::isnan(std::abs(x[i]))) largest = std::abs(x[i]);
  }
  if (largest == 0) return 0;
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += std::norm(x[i] / largest);
  return largest * std::sqrt(sum);
}

// A -> R with the reflectors below it, tau
class Reflectors : public Kernel {
 public:
  explicit Reflectors(const AttributeReader& attributes) : parts_(parts_of(attributes)) {}

  void run(Context& context) const override {
    const Batch a(context.input(0), 2);
    const int64_t length = std::min(a.elements(parts_), a.columns()) * parts_;
    const Batch packed = a.output(context, 0, a.dtype(), {a.rows(), a.columns()});
    const Batch taus = a.output(context, 1, a.dtype(), {length});
    a.for_each(context, [&](int64_t index) {
      Matrix item = a.read(index);
      Matrix tau(length, 1);
      (parts_ == 1 ? factor<double> : factor<Complex>)(item, tau);
      packed.write(index, item);
      taus.write(index, tau);
    });
  }

 private:
  template <class S>
  static void factor(Matrix& item, Matrix& taus) {
    const Elements<S> a(item), tau(taus);
    for (int64_t k = 0; k < tau.rows; ++k) {
      const S head = a(k, k);
      const double tail = length(a.column(k) + k + 1, a.rows - k - 1);
      if (tail == 0 && std::imag(head) == 0) continue;
      a(k, k) = -std::copysign(std::hypot(std::abs(head), tail), std::real(head));
      for (int64_t i = k + 1; i < a.rows; ++i) a(i, k) /= head - a(k, k);
      tau(k, 0) = (a(k, k) - head) / a(k, k);
      for (int64_t j = k + 1; j < a.columns; ++j) reflect(a, k, conjugate(tau(k, 0)), a.column(j));
    }
  }

  int64_t parts_;
};

// reflectors, tau, C -> Q C or, with `transpose`, Q' C
class Reflect : public Kernel {
 public:
  explicit Reflect(const AttributeReader& attributes)
      : transpose_(attributes.integer("transpose").value_or(0) != 0),
        parts_(parts_of(attributes)) {}

  void run(Context& context) const override {
    const Batch a(context.input(0), 2);
    const Batch taus = Batch(context.input(1, a.dtype()), 1).alongside(a);
    const Batch c = Batch(context.input(2, a.dtype()), 2).alongside(a);
    const int64_t steps = taus.elements(parts_), rows = a.elements(parts_);
    require(steps <= std::min(rows, a.columns()), "a matrix of ", rows, " by ", a.columns(),
            " cannot hold ", steps, " reflectors");
    require(c.rows() == a.rows(), "C must have ", a.rows(), " rows, not ", c.rows());
    const Batch out = a.output(context, 0, a.dtype(), {c.rows(), c.columns()});
    a.for_each(context, [&](int64_t index) {
      Matrix item = c.read(index);
      parts_ == 1 ? apply<double>(a.read(index), taus.read(index), item)
                  : apply<Complex>(a.read(index), taus.read(index), item);
      out.write(index, item);
    });
  }

 private:
  template <class S>
  void apply(Matrix reflectors, Matrix taus, Matrix& item) const {
    const Elements<S> a(reflectors), tau(taus), c(item);
    for (int64_t j = 0; j < c.columns; ++j) {
      for (int64_t step = 0; step < tau.rows; ++step) {
        const int64_t k = transpose_ ? step : tau.rows - 1 - step;
        reflect(a, k, transpose_ ? conjugate(tau(k, 0)) : tau(k, 0), c.column(j));
      }
    }
  }

  bool transpose_;
  int64_t parts_;
};

const Register<Reflectors> kReflectors("Reflectors");
const Register<Reflect> kReflect("Reflect");

}  // namespace
}  // namespace ortbridge::kernels::linalg
