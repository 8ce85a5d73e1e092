// Nodes that call PyTorch's own kernels from inside a graph on a GPU.
#pragma once

#include "ir/aten.h"
#include "ir/builder.h"
#include "schema/cuda_nodes.h"

namespace ortbridge {

inline constexpr OpName kTorchOp = "ortbridge.Torch";

// Takes the arguments and then the results, each in the order of the operator's schema.
class TorchCall {
 public:
  // `op` is such as "aten.mm.default".
  TorchCall(Builder& b, std::string op) : b_(b), op_(std::move(op)) {}

  // The next argument is an optional one that is given.
  TorchCall& some() { return prefix(Boxed::some); }
  // The next `count` arguments are the items of one.
  TorchCall& list(size_t count);
  TorchCall& none() { return argument(Boxed::none); }
  TorchCall& undefined() { return argument(Boxed::undefined); }
  TorchCall& number(const Size& value);
  TorchCall& text(std::string_view value);
  TorchCall& dtype(DType value);
  // With whatever strides it has.
  TorchCall& tensor(Value x);
  // With these strides. Where it has others, the node makes a copy.
  TorchCall& tensor(Value x, const Shape& strides);
  TorchCall& handle(Value x);

  // A tensor that PyTorch will most likely lay out in this order. If not, the node makes a copy.
  TorchCall& result(const Type& type, const Integers& order);
  TorchCall& result(const Type& type);
  TorchCall& result(Boxed kind);

  // Gives a value for each result, null for those that are unused.
  Values emit(bool draws_numbers = false);

 private:
  TorchCall& prefix(Boxed kind);
  TorchCall& argument(Boxed kind);

  Builder& b_;
  std::string op_;
  Values inputs_;
  Shape arguments_, results_;
  int64_t argument_count_ = 0;
  bool needs_order_ = false;
  std::vector<Type> types_;
  // For each result that is an output, the order of its axes.
  std::vector<std::optional<Integers>> orders_;
};

// Lowers a node to the call that it is. Throws Unsupported if PyTorch's C interface cannot make it.
Values call_torch(Builder& b, const aten::Graph& graph, const aten::Node& node,
                  const Values& values);

}  // namespace ortbridge
