// Attention(query, key, value, mask?, seed?) gives the weighted values [B, L, H, E] and, if the
// node has a second output, each query's highest score and the inverse of its softmax's sum [B, H,
// L, 2]. A logsumexp would lose that sum beside a mask of the lowest float. See problem.h for the
// inputs.
#include <algorithm>
#include <limits>

#include "kernels/attention/problem.h"
#include "kernels/gemm/few_rows.h"
#include "kernels/gemm/shares.h"

namespace ortbridge::kernels::attention {
namespace {

class Forward {
 public:
  Forward(Context& context, const Problem& problem, const Tensor& output, float* statistics)
      : p_(problem),
        output_(output),
        statistics_(statistics),
        team_(team_for(context, p_.multiplications())),
        packs_(p_.queries * p_.group > 8 || p_.query.strides[3] != 1 || p_.key.strides[3] != 1 ||
               p_.value.strides[3] != 1 || p_.width == 0),
        key_floats_(packs_ ? packed_size(p_.width, p_.keys_seen) : 0),
        member_floats_(p_.block_queries * kScoreStride + key_floats_ +
                       (packs_ ? packed_size(p_.keys_seen, p_.value_width) : 0)),
        scratch_(context.scratch<float>(team_ * member_floats_)),
        packed_unit_(context.scratch<int64_t>(team_)) {
    std::fill_n(packed_unit_, team_, -1);
  }

  void run(Context& context) const {
    const int64_t blocks = p_.group * p_.blocks_a_head();
    run_in_shares(context, team_, p_.batches * p_.key_heads * blocks,
                  [&](int64_t task, int member) { attend(task / blocks, task % blocks, member); });
  }

 private:
  void attend(int64_t unit, int64_t index, int member) const {
    const Queries block = p_.block_of(unit, index);
    const Upcoming next[] = {p_.next_queries(p_.query, unit, index),
                             p_.next_keys(p_.key, unit, index),
                             p_.next_keys(p_.value, unit, index)};
    const Matrix keys = p_.keys_of(p_.key, unit).transposed();
    const Matrix values = p_.keys_of(p_.value, unit);
    float* memory = scratch_ + member * member_floats_;
    float* packed_keys = memory + p_.block_queries * kScoreStride;
    float* packed_values = packed_keys + key_floats_;
    if (packs_ && packed_unit_[member] != unit) {
      pack_panels(keys, p_.width, p_.keys_seen, packed_keys);
      pack_panels(values, p_.keys_seen, p_.value_width, packed_values);
      packed_unit_[member] = unit;
    }

    auto* sums = const_cast<float*>(rows_of(output_, block).data);
    const int64_t stride = output_.strides[2];
    float peak[kMostQueries];
    float total[kMostQueries] = {};
    float factor[kMostQueries] = {};
    std::ranges::fill(peak, -std::numeric_limits<float>::infinity());
    const Span seen = p_.keys_for(block);
    for (int64_t begin = seen.begin, end = 0; begin < seen.end; begin = end) {
      end = Problem::block_end(begin, seen);
      const Scores scores{memory,
                          kScoreStride,
                          block.count,
                          end - begin,
                          {next, end == seen.end ? std::size(next) : 0}};
      TileMatmul scoring{.rows = block.count,
                         .columns = scores.columns,
                         .depth = p_.width,
                         .a = rows_of(p_.query, block),
                         .c = scores.data,
                         .c_stride = kScoreStride,
                         .scale = p_.scale};
      if (packs_) {
        scoring.columns = round_up(scores.columns, kPanelWidth);
        scoring.b = packed_panels(packed_keys, p_.width).from(0, begin);
        multiply(scoring);
      } else {
        multiply_by_dots(scoring, keys.from(0, begin));
      }
      p_.apply_mask(scores, block, begin);
      weigh_scores(scores, p_.dropout_at(block, begin), peak, total, factor);

      const bool first = begin == seen.begin;
      if (!first) scale_rows(sums, stride, block.count, p_.value_width, factor);
      TileMatmul summing{.rows = block.count,
                         .columns = p_.value_width,
                         .depth = scores.columns,
                         .a = {scores.data, kScoreStride},
                         .c = sums,
                         .c_stride = stride,
                         .addend = first ? nullptr : sums,
                         .addend_stride = stride};
      if (packs_) {
        summing.b = packed_panels(packed_values, p_.keys_seen).from(begin, 0);
        multiply(summing);
      } else {
        multiply_by_rows(summing, values.from(begin, 0));
      }
    }

    const float gain = p_.dropout_at(block, 0).gain();
    for (int64_t r = 0; r < block.count; ++r) {
      if (seen.end == 0) std::fill_n(sums + r * stride, p_.value_width, 0.0F);
      const float inverse = total[r] == 0 && p_.safe ? 0 : 1 / total[r];
      factor[r] = inverse * gain;
      if (statistics_ == nullptr) continue;
      statistics_[2 * (p_.row_of(block) + r)] = peak[r];
      statistics_[2 * (p_.row_of(block) + r) + 1] = inverse;
    }
    scale_rows(sums, stride, block.count, p_.value_width, factor);
  }

  const Problem& p_;
  const Tensor& output_;
  float* statistics_;
  int team_;
  // A few queries, as in decoding, read the keys and values in place.
  bool packs_;
  int64_t key_floats_;
  int64_t member_floats_;
  float* scratch_;
  int64_t* packed_unit_;
};

class Attention : public Kernel {
 public:
  explicit Attention(const AttributeReader& attributes) : settings_(attributes) {}

  void run(Context& context) const override {
    Problem p(context, settings_);
    Tensor output = output_by_position(context, 0, {p.batches, p.heads, p.queries, p.value_width});
    float* statistics = nullptr;
    if (context.output_count() > 1) {
      statistics =
          context.output(1, DType::float32, {p.batches, p.heads, p.queries, 2}).as<float>();
    }
    if (Dims{p.batches, p.heads, p.queries}.product() == 0) return;
    if (p.join_single_queries()) {
      output.strides = dense_strides({p.batches, p.heads, p.queries, p.value_width});
    }
    p.read_mask(context);
    Forward(context, p, output, statistics).run(context);
  }

 private:
  Settings settings_;
};

const Register<Attention> kAttention("Attention");

}  // namespace
}  // namespace ortbridge::kernels::attention
