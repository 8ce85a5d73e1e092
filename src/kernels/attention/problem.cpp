#include "kernels/attention/problem.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/gemm/pairs.h"

namespace ortbridge::kernels::attention {
namespace {

// The same rows with a contiguous last axis. Axes that repeat are not copied.
Tensor with_contiguous_rows(Context& context, const Tensor& tensor) {
  if (tensor.strides[-1] == 1 || tensor.shape[-1] == 1) return tensor;
  Tensor distinct = tensor;
  for (int d = 0; d < 3; ++d) {
    if (tensor.strides[d] == 0) distinct.shape[d] = 1;
  }
  return context.dense(distinct).broadcast_to(tensor.shape);
}

void heads_to_queries(Tensor& tensor, int64_t group) {
  tensor.shape[1] /= group;
  tensor.shape[2] = group;
  tensor.strides[2] = tensor.strides[1];
  tensor.strides[1] *= group;
}

}  // namespace

Settings::Settings(const AttributeReader& attributes, bool takes_dropout)
    : scale(attributes.real("scale")),
      causal(attributes.integer("causal").value_or(0) != 0),
      safe(attributes.integer("safe").value_or(1) != 0),
      dropout(takes_dropout ? attributes.real("dropout").value_or(0) : 0) {
  require(dropout >= 0 && dropout <= 1, "dropout must be between 0 and 1, not ", dropout);
}

Problem::Problem(Context& context, const Settings& settings)
    : Problem(context, settings, context.input(1, operand_dtype(context), 4),
              context.input(2, operand_dtype(context), 4)) {}

Problem::Problem(Context& context, const Settings& settings, const Tensor& all_keys,
                 const Tensor& all_values)
    : query(context.input(0, all_keys.dtype, 4)),
      key(all_keys),
      value(all_values),
      batches(query.shape[0]),
      heads(query.shape[1]),
      key_heads(key.shape[1]),
      group(key_heads > 0 ? heads / key_heads : 1),
      queries(query.shape[2]),
      keys(key.shape[2]),
      width(query.shape[3]),
      value_width(value.shape[3]),
      scale(
          settings.scale.value_or(1 / std::sqrt(static_cast<float>(std::max<int64_t>(width, 1))))),
      safe(settings.safe || keys == 0),
      causal_(settings.causal) {
  require(key.shape == Dims{batches, key_heads, keys, width} && key_heads * group == heads &&
              value.shape == Dims{batches, key_heads, keys, value_width},
          "query ", query.shape, ", key ", key.shape, " and value ", value.shape,
          " must be [B, H, L, D], [B, G, S, D] and [B, G, S, E], where G divides H");
  const Dims scores{batches, heads, queries, keys};
  if (context.has_input(3)) {
    const Tensor& mask = context.input(3);
    require(mask.dtype == DType::boolean || mask.dtype == DType::float32,
            "the mask must be bool or float32, not ", mask.dtype);
    mask_ = mask.broadcast_to(scores);
  }
  if (scores.product() == 0) mask_.reset();
  if (settings.dropout > 0) {
    dropout_.chance = settings.dropout;
    dropout_.stream = random::Stream(*context.input(4, DType::int64, 0).as<int64_t>());
  }
  pairs = query.dtype == DType::bfloat16 && multiplies_pairs() && query.numel() > 0 &&
          value.numel() > 0 && width % 2 == 0 && value_width % 2 == 0;
  for (Tensor* tensor : {&query, &key, &value}) *tensor = operand(context, *tensor);
}

Tensor Problem::operand(Context& context, const Tensor& tensor) const {
  if (tensor.dtype == DType::float32) return tensor;
  if (!pairs) return widened(context, tensor);
  return paired(context, tensor.strides[3] == 1 ? tensor : context.dense(tensor), -1);
}

Panels Problem::pack_rows(const Matrix& source, int64_t rows, int64_t columns,
                          float* target) const {
  return pairs ? pack_paired_rows(numbers_in(source), rows, columns, target)
               : pack_panels(source, rows, columns, target);
}

bool Problem::join_single_queries() {
  if (queries != 1 || group <= 1 || causal_) return false;
  heads_to_queries(query, group);
  if (mask_) heads_to_queries(*mask_, group);
  heads = key_heads;
  queries = std::exchange(group, 1);
  return true;
}

void Problem::read_mask(Context& context) {
  // Small blocks skip more of a triangle; large ones read long keys fewer times.
  const int64_t most = keys > 2 * kBlockKeys ? kMostQueries : kMostQueries / 2;
  block_queries =
      std::min(queries, round_up(ceil_div(queries, ceil_div(queries, most)), kTileRows));
  keys_seen = causal_ ? std::min(keys, queries) : keys;
  if (!mask_) return;

  const Tensor& mask = *(mask_ = with_contiguous_rows(context, *mask_));
  Dims distinct;
  for (int d = 0; d < 3; ++d) distinct.push_back(mask.strides[d] == 0 ? 1 : mask.shape[d]);
  span_strides_ = dense_strides(distinct);
  for (int d = 0; d < 3; ++d) span_strides_[d] *= distinct[d] > 1 ? 1 : 0;
  const int64_t count = distinct.product();
  spans_ = context.scratch<Span>(count);
  context.parallel_ranges(count, keys / 8, [&](int64_t begin, int64_t end, int) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t offset = row / distinct[2] / distinct[1] * mask.strides[0] +
                             row / distinct[2] % distinct[1] * mask.strides[1] +
                             row % distinct[2] * mask.strides[2];
      spans_[row] = mask.dtype == DType::boolean
                        ? span_of_flags(mask.as<uint8_t>() + offset, keys)
                        : span_of_addends(mask.as<float>() + offset, keys, !causal_);
    }
  });
  int64_t last = 0;
  for (int64_t row = 0; row < count; ++row) last = std::max(last, spans_[row].end);
  keys_seen = std::min(keys_seen, last);
}

Span Problem::span_of(const Queries& block, int64_t row) const {
  Span span{0, keys, true};
  if (spans_ != nullptr) {
    span = spans_[block.batch * span_strides_[0] + block.head * span_strides_[1] +
                  (block.first + row) * span_strides_[2]];
  }
  if (causal_) span.end = std::min(span.end, block.first + row + 1);
  return span;
}

Span Problem::keys_for(const Queries& block) const {
  Span all{keys, 0};
  for (int64_t row = 0; row < block.count; ++row) {
    const Span span = span_of(block, row);
    if (span.begin < span.end) all = {std::min(all.begin, span.begin), std::max(all.end, span.end)};
  }
  return all.end == 0 ? Span() : Span{all.begin / kPanelWidth * kPanelWidth, all.end};
}

int64_t Problem::block_end(int64_t begin, const Span& keys) {
  const int64_t left = keys.end - begin;
  const int64_t even = round_up(ceil_div(left, ceil_div(left, kBlockKeys)), kTileColumns);
  return std::min(keys.end, begin + even);
}

void Problem::apply_mask(const Scores& scores, const Queries& block, int64_t first_key) const {
  if (!mask_ && !causal_ && scores.columns % kPanelWidth == 0) return;
  Span spans[kMostQueries];
  for (int64_t row = 0; row < block.count; ++row) {
    const Span span = span_of(block, row);
    spans[row] = {std::clamp<int64_t>(span.begin - first_key, 0, scores.columns),
                  std::clamp<int64_t>(span.end - first_key, 0, scores.columns), span.plain};
  }
  MaskRows rows;
  if (mask_) {
    const int64_t offset = block.batch * mask_->strides[0] + block.head * mask_->strides[1] +
                           block.first * mask_->strides[2] + first_key;
    rows.stride = mask_->strides[2];
    if (mask_->dtype == DType::boolean) {
      rows.flags = mask_->as<uint8_t>() + offset;
    } else {
      rows.addends = mask_->as<float>() + offset;
    }
  }
  mask_scores(scores, spans, rows);
}

Dropout Problem::dropout_at(const Queries& block, int64_t first_key) const {
  return {dropout_.chance, dropout_.stream, row_of(block) * keys + first_key, keys};
}

Queries Problem::block_of(int64_t unit, int64_t index) const {
  const int64_t first = index % blocks_a_head() * block_queries;
  return {unit / key_heads, unit % key_heads * group + index / blocks_a_head(), first,
          std::min(block_queries, queries - first)};
}

Matrix Problem::keys_of(const Tensor& key_or_value, int64_t unit) const {
  return rows_of(key_or_value, {unit / key_heads, unit % key_heads, 0, keys});
}

Upcoming Problem::next_queries(const Tensor& tensor, int64_t unit, int64_t index) const {
  const bool is_last = index + 1 == group * blocks_a_head();
  if (tensor.strides[3] != 1 || (is_last && unit + 1 == batches * key_heads)) return {};
  const Queries block = is_last ? block_of(unit + 1, 0) : block_of(unit, index + 1);
  return {rows_of(tensor, block).data, block.count, tensor.shape[3], tensor.strides[2]};
}

Upcoming Problem::next_keys(const Tensor& key_or_value, int64_t unit, int64_t index) const {
  const int64_t first = index * block_queries;
  if (key_or_value.strides[3] != 1 || first >= keys_seen || unit + 1 == batches * key_heads)
    return {};
  return {keys_of(key_or_value, unit + 1).from(first, 0).data, keys_seen - first,
          key_or_value.shape[3], key_or_value.strides[2]};
}

double Problem::multiplications() const {
  // Few queries wait for memory, and an exponential costs as much as many products.
  return static_cast<double>(batches * heads) * static_cast<double>(std::max<int64_t>(queries, 8)) *
         static_cast<double>(keys_seen) * static_cast<double>(width + value_width + 16);
}

Matrix rows_of(const Tensor& tensor, const Queries& block) {
  return {tensor.as<float>() + block.batch * tensor.strides[0] + block.head * tensor.strides[1] +
              block.first * tensor.strides[2],
          tensor.strides[2], tensor.strides[3]};
}

Tensor output_by_position(Context& context, int index, const Dims& shape) {
  Tensor output = context.output(index, DType::float32, {shape[0], shape[2], shape[1], shape[3]});
  std::swap(output.shape[1], output.shape[2]);
  std::swap(output.strides[1], output.strides[2]);
  return output;
}

}  // namespace ortbridge::kernels::attention
