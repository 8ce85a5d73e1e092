// A chain of elementwise steps, run tile by tile in the L1 cache.
//
// Saved models hold programs as text, so the format only ever grows. Statements are parted by `;`.
// Each but the last two kinds defines the next value, counted from %0:
//
//   input DTYPE                     the next input
//   constant DTYPE NUMBER
//   PRIMITIVE DTYPE %a ...          one of schema/primitives.h; DTYPE is the result's
//   uniform float32 %seed AXIS...   schema/random.h's number, at the element's row-major position
//                                   among these axes. %seed is an int64 input with one element
//   dropout float32 %seed P AXIS... 1 / (1 - P) where that number is at least P, or else 0
//   output %a                       the next output
//   concat AXIS %a %b ...           the next output: these values, joined along an axis
//
// For example: input float32; constant float32 0; max float32 %0 %1; output %2
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "kernels/core/rectangle.h"
#include "kernels/elementwise/chain.h"
#include "kernels/elementwise/step.h"
#include "schema/dtype.h"

namespace ortbridge::kernels::pointwise {

class Program {
 public:
  static constexpr int kMostValues = 256;

  // A random step.
  struct RandomStep {
    int seed;  // Which input.
    std::vector<int> axes;
  };
  struct Output {
    DType dtype;
    int parts;
    int axis;  // Along which the parts are joined, if there are several.
  };

  // Throws std::invalid_argument unless the text is a well-typed program.
  explicit Program(std::string_view text);

  const std::vector<DType>& inputs() const { return inputs_; }
  const std::vector<RandomStep>& random_steps() const { return random_steps_; }
  const std::vector<Output>& outputs() const { return outputs_; }
  // The work for one element, where a copy costs 1.
  int64_t cost() const { return cost_; }

  // Runs on a rectangle of any size, on this thread, and allocates nothing. `windows` holds one for
  // each input, then one for each random step, then one for each part of each output. A random
  // step's window has no data: its offsets are the elements' positions. A computed output may be
  // the very window of an input, so an epilogue can work in place:
  //
  //   const Rectangle windows[] = {rectangle_at(c, ldc), rectangle_at(bias, 0), rectangle_at(c,
  //   ldc)}; program.run(rows, columns, windows);
  void run(int64_t rows, int64_t columns, std::span<const Rectangle> windows) const;

 private:
  class Linker;
  class Parser;
  class Runner;

  enum class Kind : uint8_t { input, constant, step, random };

  struct Term {
    Kind kind;
    DType dtype;
    Primitive primitive = Primitive::cast;
    int operand_count = 0;
    int operands[3] = {};
    // Which window, for an input or a random step; which entry of constants_, for a constant.
    int source = 0;
    Step steps[3] = {};  // By SIMD target.
    double drop_rate = 0;
    int last_reader = -1;
    int slot = 0;    // Where in the workspace it lies.
    int store = -1;  // A part of an output that it is.
  };

  // One number, repeated to fill the widest vector.
  struct alignas(64) Splat {
    char bytes[kSplatLanes * sizeof(int64_t)];
  };

  void assign_slots();
  void link();
  void run_tiles(int64_t first_row, int64_t first_column, int64_t rows, int64_t columns,
                 std::span<const Rectangle> windows) const;

  Chain chain_;
  std::vector<Term> values_;
  std::vector<Splat> constants_;
  std::vector<int> stores_;  // The value of each part of each output.
  std::vector<DType> inputs_;
  std::vector<RandomStep> random_steps_;
  std::vector<Output> outputs_;
  int64_t cost_ = 1;
  int64_t tile_elements_ = 0;
  int64_t slot_bytes_ = 0;
};

}  // namespace ortbridge::kernels::pointwise
