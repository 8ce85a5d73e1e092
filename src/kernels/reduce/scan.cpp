// Scan (x) -> y, indices?
//
// The running `kind` along the last axis: sum, prod, logsumexp, or max and min, which also give the
// last index of each extreme. As in PyTorch, float32 accumulates in float64.
#include <cmath>

#include "kernels/core/choice.h"
#include "kernels/core/rows.h"
#include "kernels/core/wide.h"
#include "kernels/reduce/running_sums.h"

namespace ortbridge::kernels {
namespace {

enum class Kind { sum, prod, logsumexp, max, min };
constexpr std::string_view kKinds[] = {"sum", "prod", "logsumexp", "max", "min"};

double log_add_exp(double a, double b) {
  if (a == b && std::isinf(a)) return a;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

class Scan : public Kernel {
 public:
  explicit Scan(const AttributeReader& attributes)
      : kind_(choice<Kind>(attributes, "kind", kKinds)) {}

  void run(Context& context) const override {
    const Tensor& x = input_with_rows(context, 0);
    require(kind_ != Kind::logsumexp || is_float(x.dtype), "logsumexp has no kernel for ", x.dtype);
    const Tensor y = context.output(0, x.dtype, x.shape);
    int64_t* indices =
        kind_ >= Kind::max ? context.output(1, DType::int64, x.shape).as<int64_t>() : nullptr;
    if (x.numel() == 0) return;
    if (kind_ == Kind::sum && x.dtype == DType::float32) return running_sums(context, x, y);
    const Walk starts = row_starts(x);
    constexpr int64_t kCostOfStep = 8;
    context.parallel_ranges(
        starts.count(), kCostOfStep * x.shape[-1], [&](int64_t begin, int64_t end, int) {
          with_wide_type(x.dtype, [&]<class Wide>(Wide) {
            for (int64_t row = begin; row < end; ++row) {
              scan_row<Wide>(x, starts.at(row)[0], y, row * x.shape[-1], indices);
            }
          });
        });
  }

 private:
  template <class Wide>
  void scan_row(const Tensor& x, int64_t from, const Tensor& y, int64_t to,
                int64_t* indices) const {
    constexpr int64_t kTile = 256;
    Wide tile[kTile], running = 0;
    int64_t best = 0;
    for (int64_t first = 0; first < x.shape[-1]; first += kTile) {
      const int64_t count = std::min(kTile, x.shape[-1] - first);
      widen(x, from + first * x.strides[-1], x.strides[-1], count, tile);
      if (first == 0) running = tile[0];
      // The first element of a row stands as it is.
      const auto accumulate = [&](auto join) {
        for (int64_t i = first == 0; i < count; ++i) tile[i] = running = join(running, tile[i]);
      };
      if (kind_ == Kind::sum) accumulate([](Wide a, Wide b) { return wrapping_add(a, b); });
      if (kind_ == Kind::prod) accumulate([](Wide a, Wide b) { return wrapping_mul(a, b); });
      if (kind_ == Kind::logsumexp) accumulate(log_add_exp);
      for (int64_t i = 0; indices != nullptr && i < count; ++i) {
        if (is_nan(tile[i]) || (kind_ == Kind::max ? tile[i] >= running : tile[i] <= running)) {
          running = tile[i];
          best = first + i;
        }
        tile[i] = running;
        indices[to + first + i] = best;
      }
      narrow(tile, count, y, to + first);
    }
  }

  Kind kind_;
};

const Register<Scan> kScan("Scan");

}  // namespace
}  // namespace ortbridge::kernels
