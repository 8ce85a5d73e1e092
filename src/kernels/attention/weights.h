// The elementwise half of attention: masks, softmax and dropout on a block of scores in cache.
#pragma once

#include <cstdint>

#include "kernels/gemm/tile.h"
#include "schema/random.h"

namespace ortbridge::kernels::attention {

// The keys [begin, end). As a row of a mask it is `plain` if the mask changes no score inside.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;
  bool plain = true;
};

// The shortest span outside of which a row of the mask leaves no weight.
Span span_of_flags(const uint8_t* flags, int64_t count);
// If `sees_all`, a finite addend such as the lowest float also counts as hiding its key, when
// another key has an ordinary one.
Span span_of_addends(const float* addends, int64_t count, bool sees_all);

// Each row is aligned to 64 bytes, and has room up to a whole panel.
struct Scores {
  float* data;
  int64_t stride;
  int64_t rows;
  int64_t columns;
  // Rows of heads that are needed soon. They are too short for the processor to see coming, so one
  // of each is fetched with each row of scores.
  std::span<const Upcoming> upcoming;
};

// At most one of the two is set.
struct MaskRows {
  const uint8_t* flags = nullptr;
  const float* addends = nullptr;
  int64_t stride = 0;
};

// Applies the mask inside each row's span, and writes -inf outside it.
void mask_scores(const Scores& scores, const Span* spans, const MaskRows& mask);

struct Dropout {
  float chance = 0;
  random::Stream stream{0};
  // The generator's index for the first score, and its step from row to row.
  int64_t index = 0;
  int64_t stride = 0;

  float gain() const { return chance < 1 ? 1 / (1 - chance) : 0; }
};

// One step of a softmax that sees its keys block by block. Scores become exp(score - peak), or 0 if
// dropped. Each row's `peak` and `total` are brought up to date, and `fade` is what its earlier
// weights must be multiplied by. The three arrays have room up to a whole panel.
void weigh_scores(const Scores& scores, const Dropout& dropout, float* peak, float* total,
                  float* fade);

// Scores become the weights after dropout, and `gradients`, which are those of these weights and
// are laid out as the scores, become those of the scores. `statistics` holds each row's peak and
// the inverse of its total; `means` the sum of its weights times their gradients. If the block
// `sees_all` keys, that is found here, and then cancels exactly where one key has all the weight.
void weigh_gradients(const Scores& scores, float* gradients, const Dropout& dropout,
                     const float* statistics, float* means, bool sees_all);

void scale_rows(float* data, int64_t stride, int64_t rows, int64_t columns, const float* factors);
// Both have contiguous rows.
void dot_rows(const Matrix& a, const Matrix& b, int64_t rows, int64_t columns, float* dots);

}  // namespace ortbridge::kernels::attention
