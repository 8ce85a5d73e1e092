// AttentionGrad(query, key, value, mask?, seed?, gradient, output, statistics) gives the gradients
// of the query [B, L, H, D], the key [B, S, G, D] and the value [B, S, G, E] and, if the node has a
// fourth output, of the scores [B, H, L, S]. `gradient` and `output` are [B, H, L, E].
#include <algorithm>

#include "kernels/attention/narrowing.h"
#include "kernels/attention/problem.h"
#include "kernels/gemm/pairs.h"
#include "kernels/gemm/shares.h"

namespace ortbridge::kernels::attention {
namespace {

// A task sums the key and value gradients of one key head. With too few of those to keep the team
// busy, each is split into parts that are added up afterwards.
int64_t parts_for(int64_t units, int64_t blocks, int team) {
  int64_t parts = 1;
  while (parts < blocks && round_up(units * parts, team) * 8 > units * parts * 9) ++parts;
  return parts;
}

Tensor by_query(Context& context, int index, const Problem& p) {
  const Tensor& tensor = context.input(index, operand_dtype(context), 4);
  const Dims shape{p.batches, p.heads, p.queries, p.value_width};
  require(tensor.shape == shape, "input ", index, " must have shape ", shape, ", not ",
          tensor.shape);
  return p.operand(context, tensor.strides[3] == 1 ? tensor : context.dense(tensor));
}

// The memory of one member of the team.
struct Workspace {
  float* weights;
  float* gradients;
  float* keys_across;
  float* values_across;
  float* keys;
  float* queries;
  float* incoming;
  // Only for bfloat16.
  float* narrow_gradients;
  float* widened;
};

class Backward {
 public:
  Backward(Context& context, Problem& problem)
      : p_(problem),
        incoming_(by_query(context, 5, p_)),
        output_(by_query(context, 6, p_)),
        statistics_(context.dense(context.input(7, DType::float32, 4))),
        query_gradient_(output_by_position(context, 0, context.input(0).shape)),
        key_gradient_(output_by_position(context, 1, context.input(1).shape)),
        value_gradient_(output_by_position(context, 2, context.input(2).shape)) {
    const Dims expected{p_.batches, p_.heads, p_.queries, 2};
    require(statistics_.shape == expected, "the statistics must have shape ", expected, ", not ",
            statistics_.shape);
    if (context.output_count() > 3) {
      score_gradient_ =
          context.output(3, DType::float32, {p_.batches, p_.heads, p_.queries, p_.keys})
              .as<float>();
    }
  }

  void run(Context& context) {
    if (statistics_.numel() == 0) {
      std::fill_n(key_gradient_.as<float>(), key_gradient_.numel(), 0.0F);
      std::fill_n(value_gradient_.as<float>(), value_gradient_.numel(), 0.0F);
      return;
    }
    p_.read_mask(context);
    const int team = team_for(context, 2.5 * p_.multiplications());
    const int64_t units = p_.batches * p_.key_heads;
    const int64_t blocks = p_.group * p_.blocks_a_head();
    const int64_t parts = parts_for(units, blocks, team);
    const int64_t sum_floats = round_up(p_.keys_seen * (p_.width + p_.value_width), kPanelWidth);
    float* all_sums = context.scratch<float>((parts > 1 ? units * parts : team) * sum_floats);
    const std::vector<Workspace> spaces = allocate(context, team);

    run_in_shares(context, team, units * parts, [&](int64_t task, int member) {
      const int64_t unit = task / parts;
      const Workspace& space = spaces[member];
      float* sums = all_sums + (parts > 1 ? task : member) * sum_floats;
      std::fill_n(sums, sum_floats, 0.0F);
      const Matrix keys = p_.keys_of(p_.key, unit);
      p_.pack_rows(keys, p_.keys_seen, p_.width, space.keys);
      pack_panels(keys.transposed(), p_.depth(p_.width), p_.keys_seen, space.keys_across);
      pack_panels(p_.keys_of(p_.value, unit).transposed(), p_.depth(p_.value_width), p_.keys_seen,
                  space.values_across);
      for (int64_t index = task % parts; index < blocks; index += parts) {
        add_block(unit, index, space, sums);
      }
      if (parts == 1) write_sums(unit, sums);
    });
    if (parts == 1) return;
    context.parallel_ranges(units, parts * sum_floats, [&](int64_t begin, int64_t end, int) {
      for (int64_t unit = begin; unit < end; ++unit) {
        float* sums = all_sums + unit * parts * sum_floats;
        for (int64_t part = 1; part < parts; ++part) {
          const float* more = sums + part * sum_floats;
          for (int64_t i = 0; i < sum_floats; ++i) sums[i] += more[i];
        }
        write_sums(unit, sums);
      }
    });
  }

 private:
  std::vector<Workspace> allocate(Context& context, int team) const {
    const int64_t sizes[] = {p_.block_queries * kScoreStride,
                             p_.block_queries * kScoreStride,
                             packed_size(p_.width, p_.keys_seen),
                             packed_size(p_.value_width, p_.keys_seen),
                             packed_size(p_.keys_seen, p_.width),
                             packed_size(p_.block_queries, p_.width),
                             packed_size(p_.block_queries, p_.value_width),
                             p_.pairs ? p_.block_queries * kScoreStride : 0,
                             p_.pairs ? packed_size(2 * p_.block_queries, p_.value_width) : 0};
    int64_t total = 0;
    for (const int64_t size : sizes) total += size;
    float* next = context.scratch<float>(team * total);
    const auto take = [&](int i) { return (next += sizes[i]) - sizes[i]; };
    std::vector<Workspace> spaces(team);
    for (Workspace& space : spaces)
      space = {take(0), take(1), take(2), take(3), take(4), take(5), take(6), take(7), take(8)};
    return spaces;
  }

  // `sums` holds the key gradient [keys_seen, D] and then the value gradient [keys_seen, E].
  void add_block(int64_t unit, int64_t index, const Workspace& space, float* sums) const {
    const Queries block = p_.block_of(unit, index);
    const Upcoming next[] = {
        p_.next_queries(p_.query, unit, index), p_.next_queries(incoming_, unit, index),
        p_.next_keys(p_.key, unit, index), p_.next_keys(p_.value, unit, index)};
    const int64_t rows = block.count;
    const Matrix queries = rows_of(p_.query, block);
    const Matrix incoming = rows_of(incoming_, block);
    const Panels packed_queries = p_.pack_rows(queries, rows, p_.width, space.queries);
    const Panels packed_incoming = p_.pack_rows(incoming, rows, p_.value_width, space.incoming);
    float means[kMostQueries];
    const Span seen = p_.keys_for(block);
    const bool sees_all = seen.end - seen.begin <= kBlockKeys;
    if (!sees_all) find_means(block, space, means);

    auto* result = const_cast<float*>(rows_of(query_gradient_, block).data);
    const int64_t stride = query_gradient_.strides[2];
    float* kept = score_gradient_ ? score_gradient_ + p_.row_of(block) * p_.keys : nullptr;
    if (kept != nullptr) std::fill_n(kept, rows * p_.keys, 0.0F);
    for (int64_t r = 0; seen.end == 0 && r < rows; ++r)
      std::fill_n(result + r * stride, p_.width, 0.0F);

    const Matrix weights{space.weights, kScoreStride};
    const Matrix gradients{space.gradients, kScoreStride};
    for (int64_t begin = seen.begin, end = 0; begin < seen.end; begin = end) {
      end = Problem::block_end(begin, seen);
      const int64_t count = end - begin;
      const Scores scores{
          space.weights, kScoreStride, rows, count, {next, end == seen.end ? std::size(next) : 0}};
      run_product({.rows = rows,
                   .columns = round_up(count, kPanelWidth),
                   .depth = p_.depth(p_.width),
                   .a = queries,
                   .b = packed_panels(space.keys_across, p_.depth(p_.width)).from(0, begin),
                   .c = space.weights,
                   .c_stride = kScoreStride,
                   .scale = p_.scale});
      p_.apply_mask(scores, block, begin);
      run_product({.rows = rows,
                   .columns = round_up(count, kPanelWidth),
                   .depth = p_.depth(p_.value_width),
                   .a = incoming,
                   .b = packed_panels(space.values_across, p_.depth(p_.value_width)).from(0, begin),
                   .c = space.gradients,
                   .c_stride = kScoreStride});
      weigh_gradients(scores, space.gradients, p_.dropout_at(block, begin),
                      statistics_.as<float>() + 2 * p_.row_of(block), means, sees_all);
      for (int64_t r = 0; kept != nullptr && r < rows; ++r) {
        std::copy_n(gradients.from(r, 0).data, count, kept + r * p_.keys + begin);
      }
      if (p_.pairs) {
        const Scores of_scores{space.gradients, kScoreStride, rows, count};
        pair_columns(of_scores, space.narrow_gradients);
        pair_rows(of_scores);
        pair_rows(scores);
      }

      float* key_sums = sums + begin * p_.width;
      float* value_sums = sums + p_.keys_seen * p_.width + begin * p_.value_width;
      run_product({.rows = count,
                   .columns = p_.value_width,
                   .depth = p_.depth(rows),
                   .a = weights.transposed(),
                   .b = packed_incoming,
                   .c = value_sums,
                   .c_stride = p_.value_width,
                   .addend = value_sums,
                   .addend_stride = p_.value_width});
      run_product({.rows = count,
                   .columns = p_.width,
                   .depth = p_.depth(rows),
                   .a = gradients.transposed(),
                   .b = packed_queries,
                   .c = key_sums,
                   .c_stride = p_.width,
                   .addend = key_sums,
                   .addend_stride = p_.width,
                   .scale = p_.scale});
      run_product({.rows = rows,
                   .columns = p_.width,
                   .depth = p_.depth(count),
                   .a = p_.pairs ? Matrix{space.narrow_gradients, kScoreStride} : gradients,
                   .b = packed_panels(space.keys, p_.depth(p_.keys_seen)).from(p_.depth(begin), 0),
                   .c = result,
                   .c_stride = stride,
                   .addend = begin == seen.begin ? nullptr : result,
                   .addend_stride = stride,
                   .scale = p_.scale});
    }
  }

  void run_product(TileMatmul product) const {
    product.pairs = p_.pairs;
    multiply(product);
  }

  void find_means(const Queries& block, const Workspace& space, float* means) const {
    Matrix both[] = {rows_of(incoming_, block), rows_of(output_, block)};
    for (int i = 0; p_.pairs && i < 2; ++i) {
      const float* wide = space.widened + i * block.count * p_.value_width;
      widen_window(block.count, p_.value_width, rectangle_at(both[i].data, 2 * both[i].row_stride),
                   rectangle_at(wide, p_.value_width));
      both[i] = {wide, p_.value_width};
    }
    dot_rows(both[0], both[1], block.count, p_.value_width, means);
  }

  void write_sums(int64_t unit, const float* sums) const {
    for (const Tensor* gradient : {&key_gradient_, &value_gradient_}) {
      const int64_t width = gradient->shape[3];
      auto* row = const_cast<float*>(p_.keys_of(*gradient, unit).data);
      for (int64_t key = 0; key < p_.keys; ++key, row += gradient->strides[2]) {
        if (key < p_.keys_seen) {
          std::copy_n(sums + key * width, width, row);
        } else {
          std::fill_n(row, width, 0.0F);
        }
      }
      sums += p_.keys_seen * width;
    }
  }

  Problem& p_;
  Tensor incoming_;
  Tensor output_;
  Tensor statistics_;
  Tensor query_gradient_;
  Tensor key_gradient_;
  Tensor value_gradient_;
  float* score_gradient_ = nullptr;
};

class AttentionGrad : public Kernel {
 public:
  explicit AttentionGrad(const AttributeReader& attributes) : settings_(attributes) {}

  void run(Context& context) const override {
    Problem problem(context, settings_);
    Backward(context, problem).run(context);
  }

 private:
  Settings settings_;
};

const Register<AttentionGrad> kAttentionGrad("AttentionGrad");

}  // namespace
}  // namespace ortbridge::kernels::attention
