#include "kernels/recurrent/sequences.h"

#include "kernels/core/caches.h"
#include "kernels/gemm/pairs.h"

namespace ortbridge::kernels {

const Cell& cell_of(const AttributeReader& attributes) {
  const std::string name = attributes.text("cell").value_or("");
  const Cell* cell = find_cell(name);
  require(cell != nullptr, "the cell must be lstm, gru, tanh or relu, not '", name, "'");
  return *cell;
}

Sequences::Sequences(Context& context, const Cell& cell, const Tensor& sample)
    : cell(cell),
      start(context.input(0, DType::float32, 4)),
      directions(start.shape[1]),
      batch(start.shape[2]),
      units(start.shape[3]),
      leading_(sample.shape) {
  require(start.shape[0] == cell.states && (directions == 1 || directions == 2) && units > 0,
          "the start must hold ", cell.states,
          " states, for 1 or 2 directions and some units, but its shape is ", start.shape);
  // Any width that is worked out from it is then known not to overflow.
  Dims{units, units, 64}.product();
  start = context.dense(start);
  const bool is_packed = context.has_input(1);
  require(sample.rank() == (is_packed ? 2 : 3) && (is_packed || sample.shape[1] == batch),
          "sequences must be [steps, ", batch, ", width], or [rows, width] with batch sizes, not ",
          sample.shape);
  leading_.pop_back();
  total_rows_ = leading_.product();
  steps = batch == 0 ? 0 : leading_[0];
  if (!is_packed) return;

  const Tensor sizes = context.dense(context.input(1, DType::int64, 1));
  steps = sizes.shape[0];
  firsts_.push_back(0);
  int64_t most = batch;
  for (const int64_t count : std::span(sizes.as<const int64_t>(), steps)) {
    require(count > 0 && count <= most, "batch sizes must fall from at most ", batch,
            " to at least 1, but one is ", count);
    require(count <= total_rows_ - firsts_.back(), "the batch sizes name more than the ",
            total_rows_, " rows");
    firsts_.push_back(firsts_.back() + count);
    most = count;
  }
  require(firsts_.back() == total_rows_, "the batch sizes name ", firsts_.back(), " of the ",
          total_rows_, " rows");
}

Dims Sequences::shape(int64_t width) const {
  Dims result = leading_;
  result.push_back(width);
  return result;
}

Dims Sequences::shape_by_direction(int64_t width) const {
  Dims result{directions};
  for (const int64_t size : shape(width)) result.push_back(size);
  return result;
}

namespace {

const Tensor& of_shape(const Context& context, int input, const Dims& shape,
                       DType dtype = DType::float32) {
  const Tensor& tensor = context.input(input, dtype);
  require(tensor.shape == shape, "input ", input, " must have the shape ", shape, ", not ",
          tensor.shape);
  return tensor;
}

}  // namespace

Tensor Sequences::rows(Context& context, int input, int64_t width) const {
  const Tensor& tensor = of_shape(context, input, shape(width));
  return tensor.strides[-1] == 1 ? tensor : context.dense(tensor);
}

Tensor Sequences::dense(Context& context, int input, const Dims& shape) const {
  return context.dense(of_shape(context, input, shape));
}

Tensor Sequences::weight(Context& context, int input) {
  if (!weight_dtype_) {
    const bool is_narrow = context.input(input).dtype == DType::bfloat16;
    weight_dtype_ = is_narrow ? DType::bfloat16 : DType::float32;
    pairs = is_narrow && units % 2 == 0 && multiplies_pairs();
  }
  const Tensor& given = of_shape(context, input, {cell.gates * units, units}, *weight_dtype_);
  if (given.dtype == DType::float32) return given;
  return pairs ? paired(context, context.dense(given), -1) : widened(context, given);
}

Sequences::Step Sequences::step(int64_t direction, int64_t index) const {
  if (index < 0 || index >= steps) return {};
  const int64_t time = direction == 0 ? index : steps - 1 - index;
  if (firsts_.empty()) return {time, batch, time * batch};
  return {time, firsts_[time + 1] - firsts_[time], firsts_[time]};
}

const float* Sequences::row_of(const Tensor& tensor, const Step& step, int64_t row) const {
  const int64_t outer = firsts_.empty() ? step.time : step.first;
  return tensor.as<float>() + outer * tensor.strides[0] + row * tensor.strides[-2];
}

float* Sequences::row_of(const Tensor& tensor, int64_t direction, const Step& step,
                         int64_t row) const {
  return tensor.as<float>() + (direction * total_rows_ + step.first + row) * tensor.shape[-1];
}

float* Sequences::state_of(const Tensor& tensor, int64_t state, int64_t direction,
                           int64_t row) const {
  return tensor.as<float>() + ((state * directions + direction) * batch + row) * units;
}

void Sequences::run(Context& context, int64_t rounds, int64_t blocks,
                    const std::function<void(const Share&, int64_t, int)>& body) const {
  // Multiplications, below which a step is not worth a meeting of the threads.
  constexpr double kLeastStep = 200e3;
  // The floats of a weight that stay in the L2 cache from one step to the next.
  const int64_t cached_weight = per_megabyte_of_level_2(160 << 10);
  const int64_t weight = cell.gates * units * depth(units);
  const double work = static_cast<double>(weight) * static_cast<double>(batch);
  const int64_t team = ceil_div(context.workers(), directions);
  const int64_t tiles = ceil_div(batch, kTileRows);

  // Threads that split the units meet after each step, but each reads only its part of the weight.
  const bool splits_units = team > 1 && blocks > 1 && work >= kLeastStep &&
                            (tiles < team || (weight > cached_weight && tiles < 4 * team));
  if (splits_units) {
    const int64_t parts = std::min(team, blocks);
    for (int64_t round = 0; round < rounds; ++round) {
      context.parallel_for(directions * parts, [&](int64_t task, int worker) {
        const int64_t part = task % parts;
        body({task / parts, 0, batch, blocks * part / parts, blocks * (part + 1) / parts}, round,
             worker);
      });
    }
    return;
  }

  // Sequences do not depend on each other, so a thread takes its own through all steps.
  const bool is_small = work * static_cast<double>(rounds) < kLeastStep;
  const int64_t parts = is_small ? 1 : std::min(team, tiles);
  const auto whole = [&](int64_t task, int worker) {
    const int64_t part = task % parts;
    const Share share{task / parts, batch * part / parts, batch * (part + 1) / parts, 0, blocks};
    for (int64_t round = 0; round < rounds; ++round) body(share, round, worker);
  };
  if (is_small) {
    for (int64_t direction = 0; direction < directions; ++direction) whole(direction, 0);
  } else {
    context.parallel_for(directions * parts, whole);
  }
}

}  // namespace ortbridge::kernels
