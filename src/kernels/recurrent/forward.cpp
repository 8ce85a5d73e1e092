// Recurrent(start, batch_sizes?, gates, weight, bias?, and the last three for the reverse
// direction) {cell}: one layer of an LSTM, a GRU or a plain recurrent network.
//
// `gates` is the input's share of the gates, for all steps. `weight` and `bias` give the hidden
// state's share, as PyTorch's weight_hh and bias_hh do. In `y` the directions lie side by side.
// `end` has the shape of `start`. `saved`, by direction, is what schema/recurrent_cells.h says.
#include "kernels/core/caches.h"
#include "kernels/gemm/pairs.h"
#include "kernels/recurrent/cells.h"
#include "kernels/recurrent/sequences.h"

namespace ortbridge::kernels {
namespace {

constexpr int kFirstGates = 2;
constexpr int kInputsPerDirection = 3;
// Their sums stay in the first-level cache until the cell has read them.
constexpr int64_t kRowsAtOnce = 4 * kTileRows;

// A block holds all gates of some hidden units, so that their cells need no other block.
class Layer {
 public:
  Layer(Context& context, const Cell& cell)
      : all_(context, cell, context.input(kFirstGates)),
        block_units_(block_units()),
        block_width_(cell.gates * block_units_),
        blocks_(ceil_div(all_.units, block_units_)) {
    const int64_t width = cell.gates * all_.units;
    for (int d = 0; d < all_.directions; ++d) {
      const int first = kFirstGates + d * kInputsPerDirection;
      gates_[d] = all_.rows(context, first, width);
      weights_[d] = all_.weight(context, first + 1);
      if (context.has_input(first + 2)) biases_[d] = all_.dense(context, first + 2, {width});
    }
    require(all_.directions == 2 || !context.has_input(kFirstGates + kInputsPerDirection),
            "there are gates for the reverse direction, but no start");
    y_ = context.output(0, DType::float32, all_.shape(all_.directions * all_.units));
    end_ = context.output(1, DType::float32, all_.start.shape);
    if (context.output_count() > 2) {
      saved_ = context.output(2, DType::float32, all_.shape_by_direction(cell.saved * all_.units));
    }
  }

  void run(Context& context) {
    std::copy_n(all_.start.as<float>(), end_.numel(), end_.as<float>());
    if (all_.steps == 0) return;
    const int64_t count = all_.directions * blocks_;
    packed_ =
        context.scratch<float>(Dims{count, all_.depth(all_.units) + 1, block_width_}.product());
    context.parallel_ranges(count, all_.units * block_width_, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) pack(i / blocks_, i % blocks_);
    });
    const int64_t room = kRowsAtOnce * block_width_;
    float* sums = context.scratch<float>(context.workers() * room);
    const int64_t rounded_floats = all_.pairs ? all_.batch * all_.units / 2 : 0;
    float* rounded = context.scratch<float>(Dims{context.workers(), rounded_floats}.product());
    all_.run(context, all_.steps, blocks_, [&](const Share& share, int64_t index, int worker) {
      float* states = rounded + worker * rounded_floats;
      if (all_.pairs) {
        each_stretch(share, index, [&](int64_t row, int64_t count, const Matrix& previous) {
          round_to_pairs(previous, count, all_.units, states + row * all_.units / 2);
        });
      }
      // Back and forth, so that a step starts with the blocks that are still in the cache.
      for (int64_t i = share.first_block; i < share.end_block; ++i) {
        const int64_t block = index % 2 == 0 ? i : share.first_block + share.end_block - 1 - i;
        step(share, index, block, states, sums + worker * room);
      }
    });
  }

 private:
  int64_t block_units() const {
    const int64_t fitting = per_megabyte_of_level_2(1 << 16) / (all_.cell.gates * all_.units);
    const int64_t most = std::clamp(fitting / kPanelWidth * kPanelWidth, kPanelWidth, kTileColumns);
    return round_up(ceil_div(all_.units, ceil_div(all_.units, most)), kPanelWidth);
  }

  // The bias, and then the panels.
  float* packed(int64_t direction, int64_t block) const {
    return packed_ + (direction * blocks_ + block) * (all_.depth(all_.units) + 1) * block_width_;
  }

  void pack(int64_t direction, int64_t block) const {
    const int64_t units = all_.units, first = block * block_units_;
    const int64_t count = std::min(block_units_, units - first);
    const Tensor& weight = weights_[direction];
    const Matrix transposed{weight.as<float>(), weight.strides[1], weight.strides[0]};
    float* bias = packed(direction, block);
    std::fill_n(bias, block_width_, 0.0f);
    for (int64_t gate = 0; gate < all_.cell.gates; ++gate) {
      if (const float* given = biases_[direction].as<float>()) {
        std::copy_n(given + gate * units + first, count, bias + gate * block_units_);
      }
      const int64_t depth = all_.depth(units);
      float* panels = bias + block_width_ + gate * block_units_ * depth;
      pack_panels(transposed.from(0, gate * units + first), depth, count, panels);
      std::fill(panels + packed_size(depth, count), panels + block_units_ * depth, 0.0f);
    }
  }

  float* y_of(int64_t direction, const Sequences::Step& step, int64_t row) const {
    return all_.row_of(y_, 0, step, row) + direction * all_.units;
  }

  // Calls visit(first row, count, their previous hidden states) for the rows that have this step.
  template <class Visit>
  void each_stretch(const Share& share, int64_t index, const Visit& visit) const {
    const int64_t d = share.direction;
    const Sequences::Step before = all_.step(d, index - 1);
    const int64_t end = std::min(share.end_row, all_.step(d, index).count);
    for (int64_t row = share.first_row, stop = 0; row < end; row = stop) {
      // Other blocks are already writing `end_`, so the previous state is read from y.
      const bool has_begun = row < before.count;
      stop = std::min({end, row + kRowsAtOnce, has_begun ? before.count : end});
      visit(row, stop - row,
            has_begun ? Matrix{y_of(d, before, row), y_.shape[-1]}
                      : Matrix{all_.state_of(all_.start, 0, d, row), all_.units});
    }
  }

  void step(const Share& share, int64_t index, int64_t block, const float* rounded,
            float* sums) const {
    const int64_t d = share.direction, units = all_.units, first = block * block_units_;
    const int64_t depth = all_.depth(units);
    const Sequences::Step now = all_.step(d, index);
    const float* bias = packed(d, block);
    each_stretch(share, index, [&](int64_t row, int64_t count, const Matrix& previous) {
      multiply({.rows = count,
                .columns = block_width_,
                .depth = depth,
                .a = all_.pairs ? Matrix{rounded + row * depth, depth} : previous,
                .b = packed_panels(bias + block_width_, depth),
                .c = sums,
                .c_stride = block_width_,
                .addend = bias,
                .pairs = all_.pairs});
      for (const float* hidden = sums; count > 0; --count, ++row, hidden += block_width_) {
        const bool saves = saved_.data != nullptr && all_.cell.saved != 0;
        step_cell(all_.cell.kind,
                  {.count = std::min(block_units_, units - first),
                   .units = units,
                   .input = all_.row_of(gates_[d], now, row) + first,
                   .hidden = hidden,
                   .hidden_stride = block_units_,
                   .h = all_.state_of(end_, 0, d, row) + first,
                   .c = all_.state_of(end_, all_.cell.states - 1, d, row) + first,
                   .y = y_of(d, now, row) + first,
                   .saved = saves ? all_.row_of(saved_, d, now, row) + first : nullptr});
      }
    });
  }

  Sequences all_;
  int64_t block_units_, block_width_, blocks_;
  Tensor gates_[2], weights_[2], biases_[2];
  Tensor y_, end_, saved_;
  float* packed_ = nullptr;
};

class Recurrent : public Kernel {
 public:
  explicit Recurrent(const AttributeReader& attributes) : cell_(cell_of(attributes)) {}

  void run(Context& context) const override {
    require(context.output_count() == 2 || context.output_count() == 3,
            "there must be 2 or 3 outputs, not ", context.output_count());
    Layer(context, cell_).run(context);
  }

 private:
  const Cell& cell_;
};

const Register<Recurrent> kRecurrent("Recurrent");

}  // namespace
}  // namespace ortbridge::kernels
