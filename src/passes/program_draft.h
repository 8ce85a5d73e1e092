// What a Pointwise node computes, in a form that passes can edit. kernels/elementwise/program.h
// describes the text that it becomes.
#pragma once

#include "ir/builder.h"

namespace ortbridge {

inline constexpr OpName kPointwiseOp = "ortbridge.Pointwise";

struct ProgramDraft {
  // Well inside the kernel's limits, which leaves room for seeds and constants.
  static constexpr size_t kMostTerms = 100;
  static constexpr size_t kMostInputs = 24;
  static constexpr size_t kMostResults = 8;

  struct Term {
    // A primitive's name, or "input", "constant", "uniform" or "dropout".
    std::string op;
    DType dtype;
    std::vector<int> operands;
    // The words after the operands, such as a constant's number.
    std::string literal;
    // For an input: a value of the draft's shape.
    Value input;
  };
  struct Result {
    // Several terms are joined along `axis`.
    std::vector<int> terms;
    int axis = 0;
    // The other kinds are for a GPU: see ort_ops/cuda/codegen/kernel_spec.h.
    enum Kind { whole, total, partial, padded } kind = whole;
    // Of a padded row.
    int64_t length = 0;
  };

  // Reads a Pointwise node.
  static ProgramDraft of(Builder& b, const Node& node);

  // Each gives the index of a term, which is an earlier one if that is the same.
  int add(Term term);
  // `value` broadcasts to the shape. One number becomes a constant.
  int read(Builder& b, Value value);

  size_t input_count() const;
  // The shape with 1 for each of `axes`.
  Shape total_shape() const;
  // Joined results, random terms and reductions depend on the shape.
  bool can_reshape() const;
  // Takes another shape for the same elements, unless an input would then have to be copied.
  bool reshape(Builder& b, const Shape& target);
  // Walks the axes in another order: each result is then transposed by `perm`.
  void transpose(Builder& b, const Integers& perm);
  // Adds a Pointwise node with the terms that the results need, and gives its outputs.
  Values emit(Builder& b) const;

  Shape shape;
  // What the draft's reductions run over, in order.
  Integers axes;
  // In any order.
  std::vector<Term> terms;
  std::vector<Result> results;
};

// The shortest text that reads back as the same number.
std::string number_text(double number);

}  // namespace ortbridge
