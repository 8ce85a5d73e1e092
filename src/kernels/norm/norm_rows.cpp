// The SIMD code of LayerNorm, RMSNorm and their gradients.
#include <cmath>

#include "kernels/core/simd.h"
#include "kernels/norm/norm.h"
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/norm/norm_rows.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "kernels/core/random-inl.h"
#include "kernels/core/sweep-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ortbridge::kernels::HWY_NAMESPACE {
namespace {

using namespace sweep;

// to = dropout(from) + residual, for the row whose first element has the index `first`.
HWY_INLINE void drop_and_add(const float* from, const std::optional<RowDropout>& dropout,
                             const float* residual, int64_t first, int64_t length, float* to) {
  if (!dropout) {
    return each(
        length, ORTBRIDGE_LANES(at) { at.store(hn::Add(at.load(from), at.load(residual)), to); });
  }
  const RowDropout mask = *dropout;
  const Vector scale = splat(mask.probability < 1 ? 1 / (1 - mask.probability) : 0);
  each(
      length, ORTBRIDGE_LANES(at) {
        const auto keeps = dropout_keeps(Tag(), mask.stream, mask.probability, first + at.index);
        const Vector kept = hn::Mul(at.load(from), hn::IfThenElseZero(keeps, scale));
        at.store(residual ? hn::Add(kept, at.load(residual)) : kept, to);
      });
}

}  // namespace

void normalize(const NormJob& job, int64_t begin, int64_t end) {
  const int64_t length = job.length;
  const double share = 1.0 / static_cast<double>(length);
  const float *weight = job.weight, *bias = job.bias;
  for (const int64_t step = rows_at_once(length); begin < end; begin += step) {
    const int64_t count = std::min(step, end - begin);
    const float* rows[kMostRowsAtOnce];
    float means[kMostRowsAtOnce], scales[kMostRowsAtOnce];
    for (int64_t r = 0; r < count; ++r) {
      const int64_t first = (begin + r) * length;
      const float* x = job.x[begin + r];
      if (job.residual || job.dropout) {
        float* sum = (job.sum ? job.sum : job.y) + first;
        drop_and_add(x, job.dropout, job.residual ? job.residual[begin + r] : nullptr, first,
                     length, sum);
        x = sum;
      }
      rows[r] = x;
      means[r] = job.centered ? share * sum(length, ORTBRIDGE_LANES(at) { return at.load(x); }) : 0;
    }
    for (int64_t r = 0; r < count; ++r) {
      const Vector guess = splat(means[r]);
      const Sums moments = sums(
          length, ORTBRIDGE_LANES(at) {
            const Vector deviation = hn::Sub(at.load(rows[r]), guess);
            return Terms{deviation, hn::Mul(deviation, deviation)};
          });
      // The deviations' own mean is the first pass's rounding error.
      const double error = job.centered ? moments.first * share : 0;
      const double variance = std::max(moments.second * share - error * error, 0.0);
      if (std::isfinite(error)) means[r] += error;
      scales[r] = 1 / std::sqrt(static_cast<float>(variance + job.epsilon));
    }
    for (int64_t r = 0; r < count; ++r) {
      const Vector mean = splat(means[r]), scale = splat(scales[r]);
      const float* x = rows[r];
      float* y = job.y + (begin + r) * length;
      each(
          length, ORTBRIDGE_LANES(at) {
            Vector v = hn::Mul(hn::Sub(at.load(x), mean), scale);
            if (weight) v = hn::Mul(v, at.load(weight));
            at.store(bias ? hn::Add(v, at.load(bias)) : v, y);
          });
      if (job.mean) job.mean[begin + r] = means[r];
      if (job.rstd) job.rstd[begin + r] = scales[r];
    }
  }
}

void norm_gradient(const NormGradJob& job, int64_t begin, int64_t end, float* dweight,
                   float* dbias) {
  const int64_t length = job.length;
  const double share = 1.0 / static_cast<double>(length);
  const float* weight = job.weight;
  for (const int64_t step = rows_at_once(2 * length); begin < end; begin += step) {
    const int64_t count = std::min(step, end - begin);
    Sums totals[kMostRowsAtOnce];
    for (int64_t row = begin; row < begin + count; ++row) {
      const float *dy = job.dy[row], *x = job.x[row];
      const Vector mean = splat(job.mean ? job.mean[row] : 0), scale = splat(job.rstd[row]);
      totals[row - begin] = sums(
          length, ORTBRIDGE_LANES(at) {
            const Vector normal = hn::Mul(hn::Sub(at.load(x), mean), scale);
            Vector g = at.load(dy);
            if (dweight) at.store(hn::MulAdd(g, normal, at.load(dweight)), dweight);
            if (dbias) at.store(hn::Add(g, at.load(dbias)), dbias);
            if (weight) g = hn::Mul(g, at.load(weight));
            return Terms{g, hn::Mul(g, normal)};
          });
    }
    for (int64_t row = begin; row < begin + count; ++row) {
      const float *dy = job.dy[row], *x = job.x[row];
      const float* addend = job.addend ? job.addend[row] : nullptr;
      const Vector mean = splat(job.mean ? job.mean[row] : 0), scale = splat(job.rstd[row]);
      const Vector level = splat(job.mean ? totals[row - begin].first * share : 0);
      const Vector slope = splat(totals[row - begin].second * share * job.rstd[row]);
      float* dx = job.dx + row * length;
      each(
          length, ORTBRIDGE_LANES(at) {
            // Rounded as in the sums: a plain product would be fused with the subtraction.
            const Vector g =
                weight ? hn::MulAdd(at.load(dy), at.load(weight), splat(0)) : at.load(dy);
            const Vector v = hn::NegMulAdd(hn::Sub(at.load(x), mean), slope, hn::Sub(g, level));
            at.store(addend ? hn::MulAdd(v, scale, at.load(addend)) : hn::Mul(v, scale), dx);
          });
      if (job.dropout) {
        drop_and_add(dx, job.dropout, nullptr, row * length, length, job.dropped + row * length);
      }
    }
  }
}

}  // namespace ortbridge::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ortbridge::kernels {

void normalize_rows(const NormJob& job, int64_t begin, int64_t end) {
  ORTBRIDGE_DISPATCH(normalize)(job, begin, end);
}

void norm_gradient_rows(const NormGradJob& job, int64_t begin, int64_t end, float* dweight,
                        float* dbias) {
  ORTBRIDGE_DISPATCH(norm_gradient)(job, begin, end, dweight, dbias);
}

}  // namespace ortbridge::kernels
#endif
