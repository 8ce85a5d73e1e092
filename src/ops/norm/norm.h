// LayerNorm, RMSNorm and their gradients, by the names of their operands and results.
// kernels/norm/norm.cpp says what they compute. They work along the last axis.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

struct Norm {
  bool centered;  // LayerNorm, or else RMSNorm.
  double epsilon;
  Value x, weight, bias, residual, seed;
  double dropout = 0;

  // What is not computed is null.
  struct Results {
    Value y, mean, rstd, sum;
    Values present() const;
  };

  // Nothing if the node is of another kind.
  static std::optional<Norm> of(const Node& node);
  static Results results_of(const Node& node);
  Results build(Builder& b, bool with_statistics, bool with_sum = false) const;
  // Builds this in the place of `old`, with the results that are still read.
  Results replace(Builder& b, const Node& old, bool with_sum = false) const;
};

struct NormGrad {
  Value dy, x, mean, rstd, weight, addend, seed;  // RMSNorm has no mean.
  double dropout = 0;
  bool weight_grad = false, bias_grad = false;

  struct Results {
    Value dx, dweight, dbias, dropped;
    Values present() const;
  };

  static std::optional<NormGrad> of(const Node& node);
  static Results results_of(const Node& node);
  Results build(Builder& b) const;
  // Builds this in the place of `old`, whose results it must include.
  Results replace(Builder& b, const Node& old) const;
};

}  // namespace ortbridge
