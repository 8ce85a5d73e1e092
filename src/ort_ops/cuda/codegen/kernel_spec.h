// What one generated kernel computes. The text is that of kernels/elementwise/program.h, without
// its random steps, and with these statements more:
//
//   over AXIS...                  the axes that the program reduces
//   REDUCTION DTYPE %a            reduces %a over those axes, and repeats the result along them:
//   sum,
//                                 prod, amax, amin, argmax, argmin, mean, or deviations (the sum of
//                                 squared ones)
//   total %a                      the next output, which has size 1 along those axes
//   partial %a                    the next output: %a summed along the other axes, which come
//   first,
//                                 into kPartialRows rows that are left to be added
//   padded %a LENGTH              the next output, with zeros up to this length along the last axis
//   uniform float32 %seed %index  schema/random.h's number
//   checked int64 %index %size    the index, after failing unless it lies in [0, size)
//   gather DTYPE %offset          the next input, read so many elements further on
//   require bool %a               fails with the program's message unless %a holds
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "schema/dtype.h"

namespace ortbridge::cuda {

struct KernelSpec {
  struct Term {
    std::string op;
    DType dtype;
    std::vector<int> operands;
    // A constant's number.
    std::string literal;
    // Which input it reads, or -1.
    int input = -1;
    // How many reductions must have finished, one after another, before it is known.
    int stage = 0;

    bool reduces() const;
  };
  struct Output {
    enum class Kind { whole, total, partial } kind = Kind::whole;
    // Several terms are joined along `axis`.
    std::vector<int> terms;
    int axis = 0;
    // Of the last axis, if it is padded.
    int64_t length = 0;
  };

  explicit KernelSpec(std::string_view text, std::string message = "");

  bool reduces() const { return !axes.empty(); }
  bool has_partials() const;
  // Whether one walk over the elements is enough, so that blocks may share it out.
  bool is_one_walk() const;

  std::vector<Term> terms;
  std::vector<Output> outputs;
  std::vector<int> axes;
  std::string message;
  int input_count = 0;
  int stages = 0;
};

}  // namespace ortbridge::cuda
