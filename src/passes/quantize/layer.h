// A node that applies a weight, and the two ways to write it with a quantized one.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace ortbridge::quantization {

struct Layer {
  enum class Kind { linear, convolution, embedding } kind;
  Node* node;
  // Which operand is the weight. The other of the first two is what it is applied to.
  int operand;
  // The graph's input that it is made from.
  Value source;
  // As a matrix, whose columns are the outputs or an embedding's rows. For a convolution, `depth`
  // is that of one tap.
  int64_t depth = 0, columns = 0;
  std::string format, reason;
};

// The weight of a linear layer or an embedding, as float32 [depth, columns].
Value matrix_of(Builder& b, const Layer& layer);
// A linear layer's result, where `multiply(rows, addend)` takes its other operand as a matrix
// [rows, depth]. The addend may be null.
Value apply_linear(Builder& b, const Layer& layer,
                   const std::function<Value(Value rows, Value addend)>& multiply);
// Adds zeros along `axis`, up to a whole number of groups.
Value in_whole_groups(Builder& b, Value x, int axis);

// These give the node's new result.
Value with_our_kernels(Builder& b, const Layer& layer);
Value with_onnx_operators(Builder& b, const Layer& layer);

}  // namespace ortbridge::quantization
