// What the normalization kernels ask of their SIMD code.
#pragma once

#include "kernels/core/rows.h"
#include "schema/random.h"

namespace ortbridge::kernels {

struct RowDropout {
  float probability;
  random::Stream stream;
};

struct NormJob {
  int64_t length;
  Rows x, residual;
  const float *weight, *bias;
  std::optional<RowDropout> dropout;
  double epsilon;
  bool centered;
  float *y, *mean, *rstd, *sum;
};

struct NormGradJob {
  int64_t length;
  Rows dy, x, addend;
  const float *mean, *rstd, *weight;
  std::optional<RowDropout> dropout;
  float *dx, *dropped;
};

void normalize_rows(const NormJob& job, int64_t begin, int64_t end);
// Also adds these rows' share to `dweight` and `dbias`, unless they are null.
void norm_gradient_rows(const NormGradJob& job, int64_t begin, int64_t end, float* dweight,
                        float* dbias);

}  // namespace ortbridge::kernels
