// The p-norm distance from each of x [B, M, D] to each of y [B, N, D], without the B * M * N * D
// differences that a formula would hold in memory. The operands are x, y and the number p.
#include <cmath>

#include "kernels/core/operator.h"

namespace ortbridge::kernels {
namespace {

struct Points {
  explicit Points(Context& context)
      : x(context.dense(context.input(0, context.input(0).dtype, 3))),
        y(context.dense(context.input(1, x.dtype, 3))),
        p(*context.input(2, DType::float64, 0).as<double>()) {
    require(x.dtype == DType::float32 || x.dtype == DType::float64,
            "the points must be float32 or float64, not ", x.dtype);
    require(x.shape[0] == y.shape[0] && x.shape[2] == y.shape[2],
            "the points may differ only in their number, but are ", x.shape, " and ", y.shape);
    require(p >= 0, "p must not be negative, but is ", p);
  }

  Dims pairs() const { return {x.shape[0], x.shape[1], y.shape[1]}; }

  // Calls body(row of x, index of that row, the first of the ys in its batch).
  template <class T, class Body>
  void for_each_row(Context& context, Body body) const {
    const int64_t block = y.shape[1] * y.shape[2];
    context.parallel_ranges(x.shape[0] * x.shape[1], block, [&](int64_t begin, int64_t end, int) {
      for (int64_t row = begin; row < end; ++row) {
        body(x.as<T>() + row * x.shape[2], row, y.as<T>() + row / x.shape[1] * block);
      }
    });
  }

  Tensor x;
  Tensor y;
  double p;
};

template <class T>
double distance(const T* x, const T* y, int64_t count, double p) {
  const auto sum = [&](auto term) {
    double sums[4] = {};
    int64_t i = 0;
    for (; i + 4 <= count; i += 4) {
      for (int lane = 0; lane < 4; ++lane) sums[lane] += term(std::abs(x[i + lane] - y[i + lane]));
    }
    for (; i < count; ++i) sums[0] += term(std::abs(x[i] - y[i]));
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  };
  if (p == 0) return sum([](T gap) { return gap > 0 ? 1 : gap; });
  if (p == 1) return sum([](T gap) { return gap; });
  if (p == 2) return std::sqrt(sum([](T gap) { return gap * gap; }));
  if (std::isfinite(p)) return std::pow(sum([&](T gap) { return std::pow(gap, T(p)); }), 1 / p);
  T largest = 0;
  for (int64_t i = 0; i < count; ++i) largest = std::max(largest, std::abs(x[i] - y[i]));
  return largest;
}

template <class T>
T slope(T difference, T length, double p) {
  if (p == 0 || difference == 0 || length == 0) return 0;
  if (p == 2) return difference / length;
  const T sign = (difference > 0) - (difference < 0);
  if (p == 1) return sign;
  if (std::isinf(p)) return std::abs(difference) == length ? sign : 0;
  return sign * std::pow(std::abs(difference) / length, T(p - 1));
}

class Distances : public Kernel {
 public:
  explicit Distances(const AttributeReader&) {}

  void run(Context& context) const override {
    const Points points(context);
    points.x.dtype == DType::float32 ? measure<float>(context, points)
                                     : measure<double>(context, points);
  }

 private:
  template <class T>
  static void measure(Context& context, const Points& points) {
    T* out = context.output(0, points.x.dtype, points.pairs()).as<T>();
    const int64_t n = points.y.shape[1], d = points.y.shape[2];
    points.for_each_row<T>(context, [&](const T* x, int64_t row, const T* ys) {
      for (int64_t j = 0; j < n; ++j) out[row * n + j] = distance(x, ys + j * d, d, points.p);
    });
  }
};

// Also takes the distances and their gradient, and gives the gradient of x.
class DistancesGrad : public Kernel {
 public:
  explicit DistancesGrad(const AttributeReader&) {}

  void run(Context& context) const override {
    const Points points(context);
    points.x.dtype == DType::float32 ? differentiate<float>(context, points)
                                     : differentiate<double>(context, points);
  }

 private:
  template <class T>
  static void differentiate(Context& context, const Points& points) {
    const auto per_pair = [&](int i) {
      return context.dense(context.input(i, points.x.dtype).broadcast_to(points.pairs())).as<T>();
    };
    const T* lengths = per_pair(3);
    const T* weights = per_pair(4);
    T* out = context.output(0, points.x.dtype, points.x.shape).as<T>();
    const int64_t n = points.y.shape[1], d = points.y.shape[2];
    points.for_each_row<T>(context, [&](const T* x, int64_t row, const T* ys) {
      std::fill_n(out + row * d, d, 0);
      for (int64_t j = 0; j < n; ++j) {
        const T length = lengths[row * n + j], weight = weights[row * n + j];
        for (int64_t i = 0; i < d; ++i) {
          out[row * d + i] += weight * slope(x[i] - ys[j * d + i], length, points.p);
        }
      }
    });
  }
};

const Register<Distances> kDistances("Distances");
const Register<DistancesGrad> kDistancesGrad("DistancesGrad");

}  // namespace
}  // namespace ortbridge::kernels
