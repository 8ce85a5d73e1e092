// Adds nodes to a graph, and takes care of constants, casts, broadcasting and result types.
#pragma once

#include <concepts>

#include "ir/graph.h"
#include "ir/unsupported.h"
#include "schema/primitives.h"

namespace ortbridge {

// A tensor, or a number that takes the dtype of the tensors beside it.
struct Operand {
  // NOLINTBEGIN(google-explicit-constructor)
  Operand(Value value) : held(value) {}
  Operand(double value) : held(value) {}
  Operand(const Size& value) : held(value) {}
  Operand(std::integral auto value) : held(Size(static_cast<int64_t>(value))) {}
  // NOLINTEND(google-explicit-constructor)
  std::variant<Value, double, Size> held;
};

// The dtype that arithmetic on `dtype` is done in: float32 for the 16-bit floats.
constexpr DType widened(DType dtype) { return is_half(dtype) ? DType::float32 : dtype; }
// PyTorch's promotion of two tensors.
DType promote(DType a, DType b);
// Counts a negative axis from the end. A tensor of rank 0 has the axis 0, as in PyTorch.
int normal_axis(int64_t axis, int rank);
Integers inverse_permutation(const Integers& perm);
Shape permuted(const Shape& shape, const Integers& perm);

class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(graph) {}
  Graph& graph() const { return graph_; }
  const Target& target() const { return graph_.target(); }

  // Any node with one output, such as a standard ONNX operator. If ONNX Runtime lacks a kernel for
  // the dtype, passes/legalize/widen_dtypes.cpp puts casts around it. For several outputs, use
  // graph().add.
  Value onnx(OpName op, Values inputs, const Type& result, Attributes attributes = {});
  // The node "ortbridge.<name>". An operand may be absent, or any view. The kernel reads input i
  // as Context::input(i).
  Values fused(FusedName name, Values inputs, const std::vector<Type>& results,
               Attributes attributes = {});
  // A fused node that writes inputs[0]; see Node::in_place. Gives the new contents.
  Value in_place(FusedName name, Values inputs, Attributes attributes = {});
  // Makes the call raise `message` unless all of `condition` is true. Only our own kernels
  // check: ONNX has no way to fail.
  // `attributes` are further ones of Assert.
  void check(Value condition, const std::string& message, Attributes attributes = {});

  // Constants.
  Value constant(const Type& type, std::string bytes);
  Value integers(const Integers& values);
  // `operand` as a tensor of `dtype`. A number has rank 0.
  Value tensor(const Operand& operand, DType dtype);
  // A view of one element.
  Value full(const Shape& shape, const Operand& fill, DType dtype);
  Value zeros(const Type& type) { return full(type.shape, 0, type.dtype); }
  // An int64 vector.
  Value sizes(const Shape& sizes);
  // int64 0, 1, ..., count - 1.
  Value iota(const Size& count);
  // The same along `axis` of a tensor of `rank` whose other sizes are 1.
  Value iota(const Size& count, int axis, int rank);

  // Views. They cost nothing in front of a kernel of ours. Axes may be negative.
  Value transpose(Value x, const Integers& perm);
  Value swap_axes(Value x, int a, int b);
  Value move_axis(Value x, int from, int to);
  Value reshape(Value x, const Shape& shape);
  Value flatten(Value x) { return reshape(x, {x.numel()}); }
  Value unsqueeze(Value x, int axis);
  Value squeeze(Value x, int axis);
  // `shape` may have more axes than x.
  Value expand(Value x, const Shape& shape);
  // `length` elements, `step` apart, which all lie inside x. `start` and `step` are not negative.
  Value slice(Value x, int axis, const Size& start, const Size& length, int64_t step = 1);
  Value select(Value x, int axis, const Size& index);
  // as_strided over the elements of x in row-major order. No stride is negative.
  Value strided(Value x, const Size& offset, const Shape& shape, const Shape& strides);

  Value concat(const Values& parts, int axis);
  // Adds `before` and `after` copies of `fill` along an axis. Neither is negative.
  Value pad(Value x, int axis, const Size& before, const Size& after, const Operand& fill = 0);

  // Elementwise. Operands are broadcast and promoted. 16-bit floats are widened and stay so: the
  // caller of a lowering casts its results. Comparisons give bool.
  Value primitive(Primitive primitive, const std::vector<Operand>& operands);
  Value cast(Value x, DType dtype);
  Value widen(Value x) { return x ? cast(x, widened(x.dtype())) : x; }
  Value where(Value condition, const Operand& yes, const Operand& no);
  Value gt(const Operand& a, const Operand& b) { return lt(b, a); }
  Value ge(const Operand& a, const Operand& b) { return le(b, a); }
  Value isnan(Value x) { return ne(x, x); }
  Value clamp(Value x, const Operand& low, const Operand& high) { return min(max(x, low), high); }

  // One method for each of the others, such as exp(x) and add(a, b).
#define ORTBRIDGE_METHOD_1(name) \
  Value name(Value x) { return primitive(Primitive::name, {x}); }
#define ORTBRIDGE_METHOD_2(name) \
  Value name(const Operand& a, const Operand& b) { return primitive(Primitive::name, {a, b}); }
#define ORTBRIDGE_METHOD(name, operands, ...) ORTBRIDGE_METHOD_##operands(name)
  ORTBRIDGE_ARITHMETIC(ORTBRIDGE_METHOD)
#undef ORTBRIDGE_METHOD
#undef ORTBRIDGE_METHOD_2
#undef ORTBRIDGE_METHOD_1

  // A copy of `node`, which may be of another graph, with other inputs. Views are simplified anew.
  Values rebuild(const Node& node, const Values& inputs);

 private:
  Graph& graph_;
};

// The primitive that a "pointwise.*" node computes.
Primitive primitive_of(const Node& node);

// At least one operand is a tensor. `==` compares handles: use Builder::eq for the elements.
Value operator+(const Operand& a, const Operand& b);
Value operator-(const Operand& a, const Operand& b);
Value operator*(const Operand& a, const Operand& b);
Value operator/(const Operand& a, const Operand& b);
Value operator&(Value a, Value b);
Value operator|(Value a, Value b);
Value operator-(Value x);
Value operator~(Value x);

}  // namespace ortbridge
