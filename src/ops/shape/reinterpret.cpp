// A view as another dtype. Here it is a copy: capture/reinterpreting.py keeps away the calls whose
// caller could tell.
#include "ops/definition.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

Values view_as_dtype(Builder& b, const Call& call) {
  const Value x = call.tensor("self");
  const Type& type = call.result();
  if (type.dtype == x.dtype()) return {x};
  unsupported_if(type.dtype == DType::boolean, "bytes as bools, which may be neither 0 nor 1");
  const bool wraps = is_integer(x.dtype()) && is_integer(type.dtype);
  if (wraps && size_of(x.dtype()) == size_of(type.dtype)) return {b.cast(x, type.dtype)};
  return b.fused("Reinterpret", {x}, {type}, {{"to", static_cast<int64_t>(type.dtype)}});
}

// Arithmetic cannot read the bits of a NaN, so there is no definition.
const Define kDefinition("Reinterpret", {.has_kernel = always});
const Lowering kViewAsDtype({"aten.view.dtype", "aten.view_copy.dtype"}, view_as_dtype);

}  // namespace
}  // namespace ortbridge
