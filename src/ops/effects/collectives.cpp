// PyTorch's functional collectives. Their gradients are collectives too, which autograd traces.
#include "ops/definition.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

const Type kToken{DType::int64, {0}};

Value collective(Builder& b, const Call& call, FusedName name, const Values& inputs,
                 const Type& result, Attributes attributes = {}) {
  if (b.target().operators == OperatorSet::standard) {
    throw Unsupported("providers other than the CPU and CUDA");
  }
  attributes["group"] = call.text("group_name");
  if (call.has("group_size")) attributes["group_size"] = call.integer("group_size");
  if (call.has("reduce_op")) attributes["reduce_op"] = call.text("reduce_op");
  if (call.has("src")) attributes["root"] = call.integer("src");
  const schema::Operator* contrib =
      schema::find((name == FusedName("AllReduce") ? "com.microsoft.Ordered" : "com.microsoft.") +
                   std::string(name.c_str()));
  Node& node = b.target().has_cpu_kernels()
                   ? *b.fused(name, inputs, {result}, attributes)[0].producer()
                   : b.graph().add(*contrib, inputs, {result, kToken}, attributes);
  b.graph().mark_effect(node);
  return node.output();
}

// Serves an operator and its coalesced form, which takes a list.
Lower each_tensor(FusedName name) {
  return [name](Builder& b, const Call& call) {
    Values results = call.has("inputs") ? call.tensors("inputs") : Values{call.tensor("input")};
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = collective(b, call, name, {results[i]}, call.result(i));
    }
    return results;
  };
}

Values all_to_all(Builder& b, const Call& call) {
  Shape splits = call.sizes("input_split_sizes");
  for (const Size& rows : call.sizes("output_split_sizes")) splits.push_back(rows);
  return {
      collective(b, call, "AllToAll", {call.tensor("input"), b.sizes(splits)}, call.result(), {})};
}

// DTensor's way from one sharded axis to another: piece i of `shard_dim` goes to rank i, and what
// arrives is joined along `gather_dim`.
Values reshard(Builder& b, const Call& call) {
  const Value x = call.tensor("input");
  const int split = call.axis("shard_dim", x.rank());
  const int joined = call.axis("gather_dim", x.rank());
  const Shape& result = call.result().shape;
  unsupported_if(split == joined || x.numel() == 0, "an empty tensor or a single axis");
  Shape pieces = x.shape();
  pieces[split] = result[split];
  pieces.insert(pieces.begin() + split, floor_div(x.size(split), result[split]));
  const Value sent = b.move_axis(b.reshape(x, pieces), split, 0);
  const Value received = collective(b, call, "AllToAll", {sent}, sent.type());
  return {b.reshape(b.move_axis(received, 0, joined), result)};
}

// The partitioner lets PyTorch wait for the collectives that PyTorch starts.
Values wait(Builder& /*b*/, const Call& call) {
  return call.has("tensors") ? call.tensors("tensors") : Values{call.tensor("tensor")};
}

const Lowering kAllReduce({"_c10d_functional.all_reduce", "_c10d_functional.all_reduce_coalesced"},
                          each_tensor("AllReduce"));
const Lowering kAllGather({"_c10d_functional.all_gather_into_tensor",
                           "_c10d_functional.all_gather_into_tensor_coalesced"},
                          each_tensor("AllGather"));
const Lowering kReduceScatter({"_c10d_functional.reduce_scatter_tensor",
                               "_c10d_functional.reduce_scatter_tensor_coalesced"},
                              each_tensor("ReduceScatter"));
const Lowering kBroadcast({"_c10d_functional.broadcast"}, each_tensor("Broadcast"));
const Lowering kAllToAll({"_c10d_functional.all_to_all_single"}, all_to_all);
const Lowering kReshard({"_dtensor.shard_dim_alltoall"}, reshard);
const Lowering kWait({"_c10d_functional.wait_tensor", "_c10d_functional.wait_tensors"}, wait);

const Define kAllReduceKernel("AllReduce", {.has_kernel = always});
const Define kAllGatherKernel("AllGather", {.has_kernel = always});
const Define kReduceScatterKernel("ReduceScatter", {.has_kernel = always});
const Define kAllToAllKernel("AllToAll", {.has_kernel = always});
const Define kBroadcastKernel("Broadcast", {.has_kernel = always});

}  // namespace
}  // namespace ortbridge
