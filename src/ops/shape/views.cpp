// Operators whose result shares memory with their argument.
#include "ir/window.h"
#include "ops/registry.h"
#include "ops/shape/slicing.h"

namespace ortbridge {
namespace {

Value first(const Call& call) { return call.tensor(call.name_at(0)); }

// Values have no strides here, so a copy is the value itself. The plan gives outputs their layout.
const Lowering kSame({"aten.alias", "aten.detach", "aten.clone", "aten.lift_fresh",
                      "aten.lift_fresh_copy", "aten.alias_copy", "aten.detach_copy", "aten.expand",
                      "aten.expand_copy", "prims.view_of", "prims.clone"},
                     [](Builder&, const Call& call) { return Values{first(call)}; });

const Lowering kReshape({"aten.view.default", "aten.view_copy.default", "aten._unsafe_view",
                         "aten._reshape_alias", "aten._reshape_copy", "aten.squeeze",
                         "aten.squeeze_copy", "aten.unsqueeze", "aten.unsqueeze_copy",
                         "prims.squeeze", "prims.reshape", "prims.collapse_view",
                         "prims.split_dim"},
                        [](Builder& b, const Call& call) {
                          return Values{b.reshape(first(call), call.result().shape)};
                        });

const Lowering kPermute({"aten.permute", "aten.permute_copy", "prims.transpose"},
                        [](Builder& b, const Call& call) {
                          return Values{b.transpose(first(call), call.integers(call.name_at(1)))};
                        });

const Lowering kT({"aten.t", "aten.t_copy"}, [](Builder& b, const Call& call) {
  return Values{b.swap_axes(first(call), 0, -1)};
});

const Lowering kTranspose({"aten.transpose.int", "aten.transpose_copy"}, [](Builder& b,
                                                                            const Call& call) {
  return Values{b.swap_axes(first(call), call.integer("dim0"), call.integer("dim1"))};
});

Values broadcast_in_dim(Builder& b, const Call& call) {
  const Value x = call.tensor("a");
  const Integers places = call.integers("broadcast_dimensions");
  Shape shape(call.result().shape.size(), 1);
  for (int d = 0; d < x.rank(); ++d) shape[places[d]] = x.size(d);
  return {b.reshape(x, shape)};
}
const Lowering kBroadcastInDim({"prims.broadcast_in_dim"}, broadcast_in_dim);

Values slice(Builder& b, const Call& call) {
  const Value x = first(call);
  const int axis = call.axis("dim", x.rank());
  const Range range = slice_range(call, x.size(axis));
  // PyTorch's form of the length is the simpler, unless it is a new symbol.
  const Size& traced = call.result().shape[axis];
  const bool is_new = traced.linear_symbol() && traced.linear_symbol()->starts_with("u") &&
                      !b.graph().binding(*traced.linear_symbol());
  return {b.slice(x, axis, range.start, is_new ? range.length : traced, range.step)};
}
const Lowering kSlice({"aten.slice.Tensor", "aten.slice_copy"}, slice);

Values select(Builder& b, const Call& call) {
  const Value x = first(call);
  const int axis = call.axis("dim", x.rank());
  return {b.select(x, axis, wrapped_index(call.size("index"), x.size(axis)))};
}
const Lowering kSelect({"aten.select.int", "aten.select_copy"}, select);

Values split(Builder& b, const Call& call) {
  const Value x = first(call);
  const int axis = call.axis("dim", x.rank());
  const bool drops_axis = call.op().starts_with("aten.unbind");
  Values parts;
  Size start;
  for (size_t i = 0; i < call.result_count(); ++i) {
    const Size length = drops_axis ? 1 : call.result(i).shape[axis];
    parts.push_back(b.reshape(b.slice(x, axis, start, length), call.result(i).shape));
    start = start + length;
  }
  return parts;
}
const Lowering kSplit({"aten.split.Tensor", "aten.split_with_sizes", "aten.unsafe_split",
                       "aten.unsafe_split_with_sizes", "aten.split_copy",
                       "aten.split_with_sizes_copy", "aten.unbind.int", "aten.unbind_copy"},
                      split);

const Lowering kDiagonal({"aten.diagonal.default", "aten.diagonal_copy"},
                         [](Builder& b, const Call& call) {
                           return Values{diagonal(b, first(call), call, call.result().shape)};
                         });

Values as_strided(Builder& b, const Call& call) {
  const Storage storage = storage_of(b, call, call.name_at(0));
  return {b.strided(storage.elements, storage.offset, call.sizes("size"), call.sizes("stride"))};
}
const Lowering kAsStrided({"aten.as_strided", "aten.as_strided_copy", "prims.as_strided"},
                          as_strided);

}  // namespace
}  // namespace ortbridge
