// What Attention and its gradient share: their first five inputs, and the scores.
//
//   query [B, H, L, D], key [B, G, S, D], value [B, G, S, E]    G divides H
//   mask, optional     bool (true lets a key be seen) or added to the scores; fits [B, H, L, S]
//   seed, optional     int64 scalar; dropout draws by the row-major index in [B, H, L, S]
//
// These three are all float32 or all bfloat16. In bfloat16 the weights and their gradients are
// rounded before they are multiplied, as in eager. Sums and results are float32 either way.
//
// AttributeReader: `scale` (1 / sqrt(D) if absent), `causal` (query i sees keys 0 to i) and
// `dropout`. A query that sees no key gives 0, or NaN if the attribute `safe` is 0.
#pragma once

#include "kernels/attention/weights.h"
#include "kernels/core/operator.h"
#include "kernels/gemm/tile.h"

namespace ortbridge::kernels::attention {

struct Settings {
  explicit Settings(const AttributeReader& attributes, bool takes_dropout = true);
  std::optional<float> scale;
  bool causal;
  bool safe;
  float dropout;
};

// Consecutive queries of one head.
struct Queries {
  int64_t batch;
  int64_t head;
  int64_t first;
  int64_t count;
};

// The scores of this many keys are held at a time.
inline constexpr int64_t kBlockKeys = 256;
// An odd number of cache lines, so that the rows do not evict each other.
inline constexpr int64_t kScoreStride = kBlockKeys + kPanelWidth;
inline constexpr int64_t kMostQueries = 96;

class Problem {
 public:
  // Checks the inputs.
  Problem(Context& context, const Settings& settings);
  // With these tensors of rank 4 in the place of inputs 1 and 2.
  Problem(Context& context, const Settings& settings, const Tensor& all_keys,
          const Tensor& all_values);

  // A tensor of rank 4 as the products read it: as float32, or else as `pairs` along its rows.
  Tensor operand(Context& context, const Tensor& tensor) const;
  // How many elements of such an operand hold `count` numbers.
  int64_t depth(int64_t count) const { return pairs ? ceil_div(count, 2) : count; }
  // Packs an operand's rows of `columns` numbers, for a sum over the rows.
  Panels pack_rows(const Matrix& source, int64_t rows, int64_t columns, float* target) const;

  // Makes the heads that share keys the queries of one head, if each has one query.
  bool join_single_queries();
  // Finds which keys each query sees. The functions below need that.
  void read_mask(Context& context);

  // Keys outside this have no weight for any of the queries. It starts at a whole panel.
  Span keys_for(const Queries& block) const;
  // The end of the block of keys that starts at `begin`.
  static int64_t block_end(int64_t begin, const Span& keys);
  // Masks the scores of `block`, which start at key `first_key`, and hides their padding.
  void apply_mask(const Scores& scores, const Queries& block, int64_t first_key) const;
  Dropout dropout_at(const Queries& block, int64_t first_key) const;

  int64_t blocks_a_head() const { return ceil_div(queries, block_queries); }
  // Block `index` of the heads that share key head `unit`, which is below B * G.
  Queries block_of(int64_t unit, int64_t index) const;
  // The row of the block's first query in a dense [B, H, L].
  int64_t row_of(const Queries& block) const {
    return (block.batch * heads + block.head) * queries + block.first;
  }
  Matrix keys_of(const Tensor& key_or_value, int64_t unit) const;
  // To fetch during block `index` of `unit`: the next block's rows of a [B, H, L, width] tensor,
  // and
  // a share of the next unit's keys or values.
  Upcoming next_queries(const Tensor& tensor, int64_t unit, int64_t index) const;
  Upcoming next_keys(const Tensor& key_or_value, int64_t unit, int64_t index) const;
  // Those of the scores and the weighted sum.
  double multiplications() const;

  Tensor query;
  Tensor key;
  Tensor value;
  int64_t batches;
  int64_t heads;
  int64_t key_heads;
  int64_t group;
  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t value_width;
  float scale;
  bool safe;
  bool pairs = false;
  int64_t block_queries = 0;
  // No query sees a key from this one on.
  int64_t keys_seen = 0;

 private:
  Span span_of(const Queries& block, int64_t row) const;

  bool causal_;
  Dropout dropout_;
  std::optional<Tensor> mask_;
  Span* spans_ = nullptr;
  Dims span_strides_;
};

// The block's rows of a [B, H, L, width] tensor.
Matrix rows_of(const Tensor& tensor, const Queries& block);
// Allocates an output in the order [B, L, H, width], and gives it with the axes of `shape`, which
// is [B, H, L, width].
Tensor output_by_position(Context& context, int index, const Dims& shape);

}  // namespace ortbridge::kernels::attention
