// QR by Householder reflectors, stored and signed as LAPACK does, so that Q and R are eager's.
// Reflector k is I - tau[k] v v', where v is 0 above row k, 1 at it, and column k of A below.
#include <cmath>

#include "kernels/linalg/batch.h"

namespace ortbridge::kernels::linalg {
namespace {

void reflect(const Matrix& reflectors, int64_t k, double tau, double* x) {
  const double* v = reflectors.column(k) + k + 1;
  const int64_t count = reflectors.rows() - k - 1;
  const double scale = -tau * (x[k] + dot(v, x + k + 1, count));
  x[k] += scale;
  add_scaled(x + k + 1, v, scale, count);
}

// Scaled, so that the squares neither overflow nor vanish.
double length(const double* x, int64_t count) {
  double largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (std::abs(x[i]) > largest || std::isnan(x[i])) largest = std::abs(x[i]);
  }
  if (largest == 0) return 0;
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += (x[i] / largest) * (x[i] / largest);
  return largest * std::sqrt(sum);
}

// A -> R with the reflectors below it, tau
class Reflectors : public Kernel {
 public:
  explicit Reflectors(const AttributeReader&) {}

  void run(Context& context) const override {
    const Batch a(context.input(0), 2);
    const int64_t steps = std::min(a.rows(), a.columns());
    const Batch packed = a.output(context, 0, a.dtype(), {a.rows(), a.columns()});
    const Batch taus = a.output(context, 1, a.dtype(), {steps});
    a.for_each(context, [&](int64_t index) {
      Matrix item = a.read(index);
      Matrix tau(steps, 1);
      for (int64_t k = 0; k < steps; ++k) tau(k, 0) = eliminate(item, k);
      packed.write(index, item);
      taus.write(index, tau);
    });
  }

 private:
  static double eliminate(Matrix& a, int64_t k) {
    const double head = a(k, k);
    const double tail = length(a.column(k) + k + 1, a.rows() - k - 1);
    if (tail == 0) return 0;
    a(k, k) = -std::copysign(std::hypot(head, tail), head);
    for (int64_t i = k + 1; i < a.rows(); ++i) a(i, k) /= head - a(k, k);
    const double tau = (a(k, k) - head) / a(k, k);
    for (int64_t j = k + 1; j < a.columns(); ++j) reflect(a, k, tau, a.column(j));
    return tau;
  }
};

// reflectors, tau, C -> Q C or, with `transpose`, Q' C
class Reflect : public Kernel {
 public:
  explicit Reflect(const AttributeReader& attributes)
      : transpose_(attributes.integer("transpose").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Batch a(context.input(0), 2);
    const Batch taus = Batch(context.input(1, a.dtype()), 1).alongside(a);
    const Batch c = Batch(context.input(2, a.dtype()), 2).alongside(a);
    const int64_t steps = taus.rows();
    require(steps <= std::min(a.rows(), a.columns()), "a matrix of ", a.rows(), " by ", a.columns(),
            " cannot hold ", steps, " reflectors");
    require(c.rows() == a.rows(), "C must have ", a.rows(), " rows, not ", c.rows());
    const Batch out = a.output(context, 0, a.dtype(), {c.rows(), c.columns()});
    a.for_each(context, [&](int64_t index) {
      const Matrix reflectors = a.read(index);
      const Matrix tau = taus.read(index);
      Matrix item = c.read(index);
      for (int64_t j = 0; j < item.columns(); ++j) {
        for (int64_t step = 0; step < steps; ++step) {
          const int64_t k = transpose_ ? step : steps - 1 - step;
          reflect(reflectors, k, tau(k, 0), item.column(j));
        }
      }
      out.write(index, item);
    });
  }

 private:
  bool transpose_;
};

const Register<Reflectors> kReflectors("Reflectors");
const Register<Reflect> kReflect("Reflect");

}  // namespace
}  // namespace ortbridge::kernels::linalg
