// RecurrentGrad(start, batch_sizes?, y, saved, dy, dend, weight, reverse_weight?) {cell}: takes
// gradients back through the steps of Recurrent.
//
// But for `dstart`, results are by direction. `previous` is the hidden state that each step began
// with, and `dgates` the gradient of the input's share of the gates. That of the hidden state's
// share is the same, but for a GRU, which has `dhidden`. The weights' gradients are then products
// over all steps at once, which are left to Gemm.
#include "kernels/gemm/pairs.h"
#include "kernels/recurrent/cells.h"
#include "kernels/recurrent/sequences.h"

namespace ortbridge::kernels {
namespace {

enum Input { kY = 2, kSaved, kDy, kDend, kWeight };

// A block is kTileColumns hidden units.
class Layer {
 public:
  Layer(Context& context, const Cell& cell)
      : all_(context, cell, context.input(kY)),
        width_(cell.gates * all_.units),
        blocks_(ceil_div(all_.units, kTileColumns)),
        y_(all_.rows(context, kY, all_.directions * all_.units)),
        dy_(all_.rows(context, kDy, all_.directions * all_.units)),
        saved_(all_.dense(context, kSaved, all_.shape_by_direction(cell.saved * all_.units))),
        dend_(all_.dense(context, kDend, all_.start.shape)) {
    for (int d = 0; d < all_.directions; ++d) weights_[d] = all_.weight(context, kWeight + d);
    dstart_ = context.output(0, DType::float32, all_.start.shape);
    previous_ = context.output(1, DType::float32, all_.shape_by_direction(all_.units));
    dgates_ = context.output(2, DType::float32, all_.shape_by_direction(width_));
    dhidden_ = cell.kind == Cell::gru ? context.output(3, DType::float32, dgates_.shape) : dgates_;
  }

  void run(Context& context) {
    std::copy_n(dend_.as<float>(), dend_.numel(), dstart_.as<float>());
    if (all_.steps == 0) return;
    const int64_t count = all_.directions * blocks_;
    packed_ = context.scratch<float>(Dims{count, all_.depth(width_), kTileColumns}.product());
    context.parallel_ranges(count, width_ * kTileColumns, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) pack(i / blocks_, i % blocks_);
    });
    const int64_t rounded_floats = all_.pairs ? all_.batch * width_ / 2 : 0;
    float* rounded = context.scratch<float>(Dims{context.workers(), rounded_floats}.product());
    // A step's product needs the gates of all blocks, so it opens the next round.
    all_.run(context, all_.steps + 1, blocks_, [&](const Share& share, int64_t round, int worker) {
      const Sequences::Step now = all_.step(share.direction, all_.steps - round);
      const int64_t rows = std::min(share.end_row, now.count) - share.first_row;
      const Matrix dhidden =
          rows > 0 ? operand(share, now, rows, rounded + worker * rounded_floats) : Matrix();
      for (int64_t i = share.first_block; i < share.end_block; ++i) {
        const int64_t block = round % 2 == 0 ? i : share.first_block + share.end_block - 1 - i;
        if (rows > 0) through_weight(share, dhidden, rows, block);
        through_cells(share, all_.steps - round - 1, block);
      }
    });
  }

 private:
  int64_t units_in(int64_t block) const {
    return std::min(kTileColumns, all_.units - block * kTileColumns);
  }

  float* packed(int64_t direction, int64_t block) const {
    return packed_ + (direction * blocks_ + block) * all_.depth(width_) * kTileColumns;
  }

  void pack(int64_t direction, int64_t block) const {
    const Tensor& weight = weights_[direction];
    const Matrix matrix{weight.as<float>(), weight.strides[0], weight.strides[1]};
    const int64_t first = block * kTileColumns, count = units_in(block);
    float* panels = packed(direction, block);
    all_.pairs ? pack_paired_rows(numbers_in(matrix).from(0, first), width_, count, panels)
               : pack_panels(matrix.from(0, first), width_, count, panels);
  }

  // The gradient of the hidden state's share, as the product reads it.
  Matrix operand(const Share& share, const Sequences::Step& step, int64_t rows, float* room) const {
    const Matrix dhidden{all_.row_of(dhidden_, share.direction, step, share.first_row), width_};
    if (!all_.pairs) return dhidden;
    round_to_pairs(dhidden, rows, width_, room);
    return {room, width_ / 2};
  }

  void through_weight(const Share& share, const Matrix& dhidden, int64_t rows,
                      int64_t block) const {
    constexpr int64_t kMostDepth = 1024;
    const int64_t d = share.direction, depth = all_.depth(width_);
    float* dh = all_.state_of(dstart_, 0, d, share.first_row) + block * kTileColumns;
    for (int64_t k = 0; k < depth; k += kMostDepth) {
      multiply({.rows = rows,
                .columns = units_in(block),
                .depth = std::min(kMostDepth, depth - k),
                .a = dhidden.from(0, k),
                .b = packed_panels(packed(d, block), depth).from(k, 0),
                .c = dh,
                .c_stride = all_.units,
                .addend = dh,
                .addend_stride = all_.units,
                .pairs = all_.pairs});
    }
  }

  void through_cells(const Share& share, int64_t index, int64_t block) const {
    const int64_t d = share.direction, units = all_.units, first = block * kTileColumns;
    const int64_t side = d * units + first, last_state = all_.cell.states - 1;
    const Sequences::Step now = all_.step(d, index), before = all_.step(d, index - 1);
    for (int64_t row = share.first_row; row < std::min(share.end_row, now.count); ++row) {
      const bool has_begun = row < before.count;
      CellGradient cell{.count = units_in(block),
                        .units = units,
                        .y = all_.row_of(y_, now, row) + side,
                        .previous_h = has_begun ? all_.row_of(y_, before, row) + side
                                                : all_.state_of(all_.start, 0, d, row) + first,
                        .dy = all_.row_of(dy_, now, row) + side,
                        .dh = all_.state_of(dstart_, 0, d, row) + first,
                        .dc = all_.state_of(dstart_, last_state, d, row) + first,
                        .dinput = all_.row_of(dgates_, d, now, row) + first,
                        .dhidden = all_.row_of(dhidden_, d, now, row) + first};
      if (all_.cell.saved != 0) cell.saved = all_.row_of(saved_, d, now, row) + first;
      if (all_.cell.kind == Cell::lstm) {
        cell.previous_c = first + (has_begun ? all_.row_of(saved_, d, before, row) + width_
                                             : all_.state_of(all_.start, 1, d, row));
      }
      differentiate_cell(all_.cell.kind, cell);
      std::copy_n(cell.previous_h, cell.count, all_.row_of(previous_, d, now, row) + first);
    }
  }

  Sequences all_;
  int64_t width_, blocks_;
  Tensor y_, dy_, saved_, dend_, weights_[2];
  Tensor dstart_, previous_, dgates_, dhidden_;
  float* packed_ = nullptr;
};

class RecurrentGrad : public Kernel {
 public:
  explicit RecurrentGrad(const AttributeReader& attributes) : cell_(cell_of(attributes)) {}

  void run(Context& context) const override {
    const int outputs = cell_.kind == Cell::gru ? 4 : 3;
    require(context.output_count() == outputs, "there must be ", outputs, " outputs, not ",
            context.output_count());
    Layer(context, cell_).run(context);
  }

 private:
  const Cell& cell_;
};

const Register<RecurrentGrad> kRecurrentGrad("RecurrentGrad");

}  // namespace
}  // namespace ortbridge::kernels
