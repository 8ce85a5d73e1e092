// What Recurrent and RecurrentGrad share: the sizes of a call, and the way through its steps.
//
// A tensor with a row for each step of each sequence is [steps, batch, width]. With `batch_sizes`
// it is [rows, width], as in a PackedSequence: step t has a row for each of the first
// batch_sizes[t] sequences. Direction 1 takes the steps from the last to the first.
#pragma once

#include "kernels/core/operator.h"
#include "schema/recurrent_cells.h"

namespace ortbridge::kernels {

const Cell& cell_of(const AttributeReader& attributes);

// Some rows of the batch and some blocks of hidden units, in one direction.
struct Share {
  int64_t direction;
  int64_t first_row, end_row;
  int64_t first_block, end_block;
};

class Sequences {
 public:
  // Reads `start`, [states, directions, batch, units], and `batch_sizes` from inputs 0 and 1.
  // `sample` has a row for each step of each sequence.
  Sequences(Context& context, const Cell& cell, const Tensor& sample);

  const Cell& cell;
  // Dense.
  Tensor start;
  int64_t directions, batch, units, steps;

  // The shape of a tensor with such rows, and that of one such tensor for each direction.
  Dims shape(int64_t width) const;
  Dims shape_by_direction(int64_t width) const;
  // Checks an input, and gives it with dense rows.
  Tensor rows(Context& context, int input, int64_t width) const;
  // Checks an input, and gives it dense.
  Tensor dense(Context& context, int input, const Dims& shape) const;
  // Checks a recurrent weight. It is float32 or bfloat16, alike in both directions. It gives
  // float32, or else pairs along contiguous rows, and the other operand must then be rounded too.
  Tensor weight(Context& context, int input);
  bool pairs = false;
  // How many elements of an operand hold `count` numbers.
  int64_t depth(int64_t count) const { return pairs ? count / 2 : count; }

  // One step, as a direction meets it.
  struct Step {
    int64_t time = 0;
    // How many sequences have it, and the number of rows in the steps of earlier times.
    int64_t count = 0;
    int64_t first = 0;
  };
  // Before the first and after the last, a step that no sequence has.
  Step step(int64_t direction, int64_t index) const;
  // In what `rows` gave.
  const float* row_of(const Tensor& tensor, const Step& step, int64_t row) const;
  // The same in a dense tensor of shape_by_direction.
  float* row_of(const Tensor& tensor, int64_t direction, const Step& step, int64_t row) const;
  // In a dense tensor of start's shape.
  float* state_of(const Tensor& tensor, int64_t state, int64_t direction, int64_t row) const;

  // Calls body(share, round, worker) for all rows and blocks, in each of `rounds` rounds. A call
  // may read what earlier rounds wrote for its rows, in any block.
  void run(Context& context, int64_t rounds, int64_t blocks,
           const std::function<void(const Share&, int64_t, int)>& body) const;

 private:
  Dims leading_;
  std::optional<DType> weight_dtype_;
  int64_t total_rows_;
  // For packed sequences: each step's `first`, and then the total.
  std::vector<int64_t> firsts_;
};

}  // namespace ortbridge::kernels
