// PyTorch's functional collectives. Their gradients are collectives too, which autograd traces.
#include "lowering/definition.h"
#include "lowering/registry.h"

namespace ortbridge {
namespace {

Value collective(Builder& b, const Call& call, const char* name, const Values& inputs,
                 const Type& result, Attributes attributes) {
  if (b.dialect() == Dialect::standard) {
    throw Unsupported("providers other than the CPU and CUDA");
  }
  attributes["group"] = call.text("group_name");
  if (call.has("group_size")) attributes["group_size"] = call.integer("group_size");
  if (call.has("reduce_op")) attributes["reduce_op"] = call.text("reduce_op");
  if (call.has("src")) attributes["root"] = call.integer("src");
  const Value output =
      b.dialect() == Dialect::native
          ? b.fused(name, inputs, {result}, attributes)[0]
          : b.onnx(std::string("com.microsoft.") + name, inputs, result, attributes);
  b.graph().mark_effect(*output.producer());
  return output;
}

// Serves an operator and its coalesced form, which takes a list.
Lower each_tensor(const char* name) {
  return [name](Builder& b, const Call& call) {
    Values results = call.has("inputs") ? call.tensors("inputs") : Values{call.tensor("input")};
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = collective(b, call, name, {results[i]}, call.result(i), {});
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

// Our collectives have finished when they return, but one that PyTorch started may not have.
Values wait(Builder& /*b*/, const Call& call) { return {call.tensor("tensor")}; }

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
const Lowering kWait({"_c10d_functional.wait_tensor"}, wait);

const Define kAllReduceKernel("AllReduce", {.has_kernel = always});
const Define kAllGatherKernel("AllGather", {.has_kernel = always});
const Define kReduceScatterKernel("ReduceScatter", {.has_kernel = always});
const Define kAllToAllKernel("AllToAll", {.has_kernel = always});
const Define kBroadcastKernel("Broadcast", {.has_kernel = always});

}  // namespace
}  // namespace ortbridge
