// Positions in sorted sequences.
#include "ops/index/search.h"

#include <bit>

#include "ops/definition.h"
#include "ops/promotion.h"

namespace ortbridge {
namespace {

// One step of the binary search for each bit of the length, on all values at once.
Values search_in_onnx(Builder& b, const Node& node) {
  const Value sequences = node.input(0), values = node.input(1);
  const Size& n = sequences.size(-1);
  Value count = b.zeros(node.output().type());
  for (int64_t step = std::bit_floor<uint64_t>(n.is_constant() ? n.value() : 1LL << 31); step > 0;
       step /= 2) {
    const Value probe = b.onnx("GatherElements", {sequences, b.min(count + step, n) - 1},
                               values.type(), {{"axis", int64_t{-1}}});
    const Value before = node.integer("right") ? b.gt(probe, values) : b.ge(probe, values);
    count = b.where(before, count, b.min(count + step, n));
  }
  return {count};
}

const Define kDefinition("SearchSorted", {.standard = search_in_onnx, .has_kernel = always});

Values positions(Builder& b, const Call& call) {
  const char* name = call.is("aten.bucketize") ? "boundaries" : "sorted_sequence";
  unsupported_if(is_half(call.tensor(name).dtype()) && !call.is_tensor("self"),
                 "a number and 16-bit floats");
  const DType common = result_type(call, name, "self");
  const DType dtype = is_float(common) ? common : DType::int64;
  Value sequences = promoted(b, call, name, dtype);
  if (call.has("sorter")) {
    const Value sorter = call.tensor("sorter");
    b.check(b.ge(sorter, 0) & b.lt(sorter, sequences.size(-1)),
            "searchsorted: a sorter index is out of range");
    sequences = b.onnx("GatherElements", {sequences, b.clamp(sorter, 0, sequences.size(-1) - 1)},
                       sequences.type(), {{"axis", int64_t{-1}}});
  }
  Value values = promoted(b, call, "self", dtype);
  if (sequences.rank() == 1) values = b.flatten(values);
  const bool right = call.flag("right") || (call.has("side") && call.text("side") == "right");
  return {b.reshape(search_sorted(b, sequences, values, right), call.result().shape)};
}

const Lowering kSearchSorted({"aten.searchsorted", "aten.bucketize"}, positions);

}  // namespace

Value search_sorted(Builder& b, Value sequences, Value values, bool right) {
  return b.fused("SearchSorted", {sequences, values}, {{DType::int64, values.shape()}},
                 {{"right", int64_t{right}}})[0];
}

}  // namespace ortbridge
