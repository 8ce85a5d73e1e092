// Attention(query, key, value, mask?, seed?) gives the weighted values [B, L, H, E] and, if the
// node has a second output, each query's highest score and the inverse of its softmax's sum [B, H,
// L, 2]. A logsumexp would lose that sum beside a mask of the lowest float. See problem.h for the
// inputs.
#include "kernels/attention/forward.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/attention/narrowing.h"
#include "kernels/gemm/few_rows.h"
#include "kernels/gemm/shares.h"

namespace ortbridge::kernels::attention {
namespace {

constexpr float kNoPeak = -std::numeric_limits<float>::infinity();

// The weighted values of some keys, before they are divided by the total of the weights.
struct Sums {
  float* data;
  int64_t stride;
  // For each query, with room up to a whole panel.
  float* peak;
  float* total;
};

class Forward {
 public:
  Forward(Context& context, const Problem& problem, const Tensor& output, float* statistics)
      : p_(problem),
        output_(output),
        statistics_(statistics),
        team_(team_for(context, p_.multiplications())),
        packs_(p_.queries * p_.group > 8 || p_.query.strides[3] != 1 || p_.key.strides[3] != 1 ||
               p_.value.strides[3] != 1 || p_.width == 0 || p_.pairs),
        key_floats_(packs_ ? packed_size(p_.width, p_.keys_seen) : 0),
        member_floats_(p_.block_queries * kScoreStride + key_floats_ +
                       (packs_ ? packed_size(p_.keys_seen, p_.value_width) : 0)),
        scratch_(context.scratch<float>(team_ * member_floats_)),
        packed_unit_(context.scratch<int64_t>(team_)) {
    std::fill_n(packed_unit_, team_, -1);
  }

  void run(Context& context) const {
    const int64_t blocks = p_.group * p_.blocks_a_head(),
                  tasks = p_.batches * p_.key_heads * blocks;
    // It goes by the shape alone, so that the result does not depend on the number of threads.
    constexpr int64_t kEnoughTasks = 32;
    if (!packs_ && tasks < kEnoughTasks && p_.keys_seen > kPartKeys) {
      run_in_parts(context, blocks, tasks);
      return;
    }
    run_in_shares(context, team_, tasks, [&](int64_t task, int member) {
      const Queries block = p_.block_of(task / blocks, task % blocks);
      float peak[kMostQueries], total[kMostQueries];
      const Sums sums{output_of(block), output_.strides[2], peak, total};
      attend(task / blocks, task % blocks, p_.keys_for(block), sums, member);
      normalize(block, sums);
    });
  }

 private:
  static constexpr int64_t kPartKeys = 128;

  float* output_of(const Queries& block) const {
    return const_cast<float*>(rows_of(output_, block).data);
  }

  // A token has too few heads for the threads to share evenly, so they share the keys too.
  void run_in_parts(Context& context, int64_t blocks, int64_t tasks) const {
    const int64_t parts = ceil_div(p_.keys_seen, kPartKeys);
    const int64_t stride = round_up(p_.value_width, kPanelWidth);
    const int64_t floats = 2 * kPanelWidth + p_.block_queries * stride;
    auto* memory = context.scratch<float>(tasks * parts * floats);
    const auto sums_of = [&](int64_t piece) {
      float* own = memory + piece * floats;
      return Sums{own + 2 * kPanelWidth, stride, own, own + kPanelWidth};
    };
    run_in_shares(context, team_, tasks * parts, [&](int64_t piece, int member) {
      const int64_t unit = piece / parts / blocks, index = piece / parts % blocks;
      const int64_t first = piece % parts * kPartKeys;
      const Span seen = p_.keys_for(p_.block_of(unit, index));
      attend(unit, index, {std::max(seen.begin, first), std::min(seen.end, first + kPartKeys)},
             sums_of(piece), member);
    });
    for (int64_t task = 0; task < tasks; ++task) {
      const Queries block = p_.block_of(task / blocks, task % blocks);
      const Sums all = sums_of(task * parts);
      for (int64_t part = 1; part < parts; ++part)
        add(sums_of(task * parts + part), all, block.count);
      normalize(block, all);
      for (int64_t r = 0; r < block.count; ++r) {
        std::copy_n(all.data + r * stride, p_.value_width,
                    output_of(block) + r * output_.strides[2]);
      }
    }
  }

  void add(const Sums& part, const Sums& all, int64_t rows) const {
    for (int64_t r = 0; r < rows; ++r) {
      const float peak = std::max(all.peak[r], part.peak[r]);
      const auto fade = [&](float from) { return from == kNoPeak ? 1 : std::exp(from - peak); };
      const float old = fade(all.peak[r]), fresh = fade(part.peak[r]);
      float* into = all.data + r * all.stride;
      const float* from = part.data + r * part.stride;
      for (int64_t i = 0; i < p_.value_width; ++i) into[i] = into[i] * old + from[i] * fresh;
      all.total[r] = all.total[r] * old + part.total[r] * fresh;
      all.peak[r] = peak;
    }
  }

  void attend(int64_t unit, int64_t index, const Span& seen, const Sums& result, int member) const {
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
      pack_panels(keys, p_.depth(p_.width), p_.keys_seen, packed_keys);
      p_.pack_rows(values, p_.keys_seen, p_.value_width, packed_values);
      packed_unit_[member] = unit;
    }

    const auto& [sums, stride, peak, total] = result;
    float factor[kMostQueries] = {};
    std::fill_n(peak, round_up(block.count, kPanelWidth), kNoPeak);
    std::fill_n(total, round_up(block.count, kPanelWidth), 0.0F);
    for (int64_t r = 0; r < block.count && seen.begin >= seen.end; ++r) {
      std::fill_n(sums + r * stride, p_.value_width, 0.0F);
    }
    for (int64_t begin = seen.begin, end = 0; begin < seen.end; begin = end) {
      end = Problem::block_end(begin, seen);
      const Scores scores{memory,
                          kScoreStride,
                          block.count,
                          end - begin,
                          {next, end == seen.end ? std::size(next) : 0}};
      TileMatmul scoring{.rows = block.count,
                         .columns = scores.columns,
                         .depth = p_.depth(p_.width),
                         .a = rows_of(p_.query, block),
                         .c = scores.data,
                         .c_stride = kScoreStride,
                         .scale = p_.scale,
                         .pairs = p_.pairs};
      if (packs_) {
        scoring.columns = round_up(scores.columns, kPanelWidth);
        scoring.b = packed_panels(packed_keys, scoring.depth).from(0, begin);
        multiply(scoring);
      } else {
        multiply_by_dots(scoring, keys.from(0, begin));
      }
      p_.apply_mask(scores, block, begin);
      weigh_scores(scores, p_.dropout_at(block, begin), peak, total, factor);
      if (p_.pairs) pair_columns(scores, scores.data);

      const bool first = begin == seen.begin;
      if (!first) scale_rows(sums, stride, block.count, p_.value_width, factor);
      TileMatmul summing{.rows = block.count,
                         .columns = p_.value_width,
                         .depth = p_.depth(scores.columns),
                         .a = {scores.data, kScoreStride},
                         .c = sums,
                         .c_stride = stride,
                         .addend = first ? nullptr : sums,
                         .addend_stride = stride,
                         .pairs = p_.pairs};
      if (packs_) {
        summing.b = packed_panels(packed_values, p_.depth(p_.keys_seen)).from(p_.depth(begin), 0);
        multiply(summing);
      } else {
        multiply_by_rows(summing, values.from(begin, 0));
      }
    }
  }

  void normalize(const Queries& block, const Sums& result) const {
    const auto& [sums, stride, peak, total] = result;
    float factor[kMostQueries] = {};
    const float gain = p_.dropout_at(block, 0).gain();
    for (int64_t r = 0; r < block.count; ++r) {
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
    attend(context, p);
  }

 private:
  Settings settings_;
};

const Register<Attention> kAttention("Attention");

}  // namespace

void attend(Context& context, Problem& p) {
  Tensor output = output_by_position(context, 0, {p.batches, p.heads, p.queries, p.value_width});
  float* statistics = nullptr;
  if (context.output_count() > 1) {
    statistics = context.output(1, DType::float32, {p.batches, p.heads, p.queries, 2}).as<float>();
  }
  if (Dims{p.batches, p.heads, p.queries}.product() == 0) return;
  if (p.join_single_queries()) {
    output.strides = dense_strides({p.batches, p.heads, p.queries, p.value_width});
  }
  p.read_mask(context);
  Forward(context, p, output, statistics).run(context);
}

}  // namespace ortbridge::kernels::attention
