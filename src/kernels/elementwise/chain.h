// The fast way to run a program of plain float32 arithmetic, which is what models mostly have.
//
// Eight vectors stay in registers as an accumulator while each link of the chain is applied to
// them, so a step costs one load and no store, and all operands stream from memory together. The
// results are those of the steps, bit for bit.
#pragma once

#include <span>
#include <vector>

#include "kernels/core/rectangle.h"

namespace ortbridge::kernels::pointwise {

struct Chain {
  static constexpr int kMostValues = 48;
  static constexpr int kMostLinks = 4 * kMostValues;

  // In the accumulator, a 16-bit float is a float32 and a bool is a mask.
  // clang-format off
  enum class Code {
    load, load_bfloat16, load_bool, load_repeated, store, store_bfloat16, round_to_bfloat16,
    load_float16, store_float16, round_to_float16,
    add, sub, sub_from, mul, div, max, min, neg, lt, le, bit_and, bit_or,
    // The accumulator is the condition, the first choice or the second. The other two are this
    // link's operand and the next one's, which is never `saved`.
    where, where_chosen, where_refused,
    sigmoid, gelu, gelu_slope, gelu_tanh, gelu_tanh_slope,
  };
  // clang-format on

  struct Link {
    Code code;
    // `saved` is a second set of registers. Spills stall the loads around them.
    enum class Place { window, constant, spill, saved } place = Place::spill;
    // Which window, or which of `constants`, or which value.
    int index = -1;
  };
  struct alignas(64) Constant {
    float lanes[16];
  };
  struct Extent {
    int64_t rows = 0;
    int64_t columns = 0;
  };

  // Does the top left corner that whole blocks cover, and gives its size, which may be 0.
  Extent run(int64_t rows, int64_t columns, std::span<const Rectangle> windows) const;

  // Empty if the program has a step that no link does.
  std::vector<Link> links;
  std::vector<Constant> constants;
  // For each input's window, which value it is if a link reads it as float32, or else -1.
  std::vector<int> float_inputs;
};

}  // namespace ortbridge::kernels::pointwise
