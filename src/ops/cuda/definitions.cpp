#include "ops/cuda/definitions.h"

#include <cmath>
#include <set>

#include "ops/cuda/torch_call.h"
#include "ops/image/windows.h"
#include "ops/index/indexing.h"
#include "ops/norm/norm.h"
#include "ops/reduce/reduction.h"

namespace ortbridge {
namespace {

Values reduce(Builder& b, const Node& node) {
  Value x = node.input(0);
  Integers axes = node.integers("axes");
  if (axes.empty()) x = b.unsqueeze(x, static_cast<int>(axes.emplace_back(x.rank())));
  const std::string& kind = node.text("kind");
  const bool adds = kind == "sum" || kind == "prod" || kind == "squares";
  if (adds) x = b.cast(x, node.output().dtype());
  if (x.dtype() == DType::boolean) x = b.cast(x, DType::uint8);
  if (kind == "squares") x = x * x;

  const auto totals = [&](const std::string& kinds, std::initializer_list<DType> dtypes) {
    Shape shape = x.shape();
    for (const int64_t axis : axes) shape[axis] = 1;
    std::vector<Type> types;
    for (const DType dtype : dtypes) types.push_back({dtype, shape});
    Values values = b.fused("Total", {x}, types, {{"axes", axes}, {"kinds", kinds}});
    for (Value& value : values) value = b.reshape(value, node.output().shape());
    return values;
  };
  const DType dtype = x.dtype();
  const Value count = b.tensor(reduced_count(x, axes), dtype);
  if (kind == "mean") return {totals("sum", {dtype})[0] / count};
  if (kind == "max" || kind == "min") return totals("a" + kind, {dtype});
  if (adds) return totals(kind == "prod" ? "prod" : "sum", {dtype});
  if (kind != "variance") return totals("a" + kind.substr(3) + " " + kind, {dtype, DType::int64});
  const Values moments = totals("deviations mean", {dtype, dtype});
  return {moments[0] / b.max(count - node.real("correction"), 0), moments[1]};
}

Values norm(Builder& b, const Node& node) {
  const Norm norm = *Norm::of(node);
  const Norm::Results old = Norm::results_of(node);
  const Value centre = norm.centered ? mean(b, norm.x, {-1}, true) : Value();
  const Value x = centre ? norm.x - centre : norm.x;
  const Value rstd = b.rsqrt(mean(b, x * x, {-1}, true) + norm.epsilon);
  Value y = norm.weight ? x * rstd * norm.weight : x * rstd;
  if (norm.bias) y = y + norm.bias;
  return Norm::Results{y, old.mean ? centre : Value(), old.rstd ? rstd : Value()}.present();
}

Values softmax(Builder& b, const Node& node) {
  const Value x = node.input(0), top = amax(b, x, {-1}, true);
  const Value power = b.exp(x - top), total = sum(b, power, {-1}, true);
  if (node.is("ortbridge.LogSoftmax")) return {x - top - b.log(total)};
  const bool is_safe = node.integer("safe", 0) != 0;
  return {is_safe ? b.where(b.eq(top, -HUGE_VAL), 0, power / total) : power / total};
}

// The target's score is a sum over the row, which is being read anyway.
Values cross_entropy(Builder& b, const Node& node) {
  const Value logits = node.input(0), given = b.unsqueeze(node.input(1), -1);
  const Value counted = b.ne(given, node.integer("ignore_index"));
  const Value target =
      b.onnx("pointwise.checked",
             {b.where(counted, given, 0), b.tensor(logits.size(-1), DType::int64)}, given.type());
  const Value top = amax(b, logits, {-1}, true);
  const Value picked =
      sum(b, b.where(b.eq(b.iota(logits.size(-1)), target), logits, 0), {-1}, true);
  const Value rest = b.log(sum(b, b.exp(logits - top), {-1}, true));
  return {b.squeeze(b.where(counted, rest - (picked - top), 0), -1), b.concat({top, rest}, -1)};
}

Values random(Builder& b, const Node& node) {
  const Value result = node.output();
  const Value numbers =
      b.onnx("pointwise.uniform",
             {node.input(0), b.reshape(b.iota(result.numel()), result.shape())}, result.type());
  if (!node.has("p")) return {numbers};
  const double p = node.real("p");
  return {b.where(b.ge(numbers, p), p < 1 ? 1 / (1 - p) : 0.0, 0.0)};
}

Values channel_moments(Builder& b, const Node& node) {
  const Moments found = moments(b, node.input(0), all_but_channels(node.input(0).rank()), false);
  return {found.mean, found.variance};
}

Values scatter_in_torch(Builder& b, const Node& node) {
  static const std::map<std::string, std::string> kReductions{
      {"add", "sum"}, {"mul", "prod"}, {"max", "amax"}, {"min", "amin"}};
  const std::string& reduction = node.text("reduction");
  const bool combines = reduction != "none";
  const Value index = b.cast(node.input(2), DType::int64);
  const DType dtype =
      combines && node.output().dtype() == DType::boolean ? DType::int32 : node.output().dtype();
  const Value x = b.cast(node.input(0), dtype);
  TorchCall call(b, combines ? "aten.scatter_reduce.two" : "aten.scatter.src");
  call.tensor(x, dense_strides(x.shape())).number(node.integer("axis")).tensor(index);
  call.tensor(b.expand(b.cast(node.input(1), dtype), index.shape()));
  if (combines) call.text(kReductions.at(reduction)).number(1);
  return call.result(x.type()).emit();
}

// With one index, which repeats along the other axes.
Values slices_as_elements(Builder& b, const Node& node) {
  unsupported_if(node.inputs.size() != 3 || node.has("skip"), "a GPU");
  const Value x = node.input(0);
  const int axis = static_cast<int>(node.integer("axis"));
  Value index = b.cast(node.input(2), DType::int64);
  if (node.integer("wrap", 0) != 0) index = b.where(b.lt(index, 0), index + x.size(axis), index);
  Shape given = x.shape(), flat = x.shape(), along(x.rank(), 1);
  given.insert(given.erase(given.begin() + axis), index.shape().begin(), index.shape().end());
  flat[axis] = along[axis] = index.numel();
  return {scatter_elements(b, x, axis, b.expand(b.reshape(index, along), flat),
                           b.reshape(b.expand(node.input(1), given), flat),
                           node.text("reduction"))};
}

std::string name_of(const Node& node) { return std::string(node.op->type()); }

}  // namespace

bool has_cuda_kernel(const Node& node) {
  static const std::set<std::string> kKernels{
      "Assert",        "Concat",    "CopyInto", "GatherElements", "GatherSlices", "MaxPool2d",
      "MaxPool2dGrad", "Pointwise", "Matmul",   "Torch",          "Total"};
  return node.is_fused() && kKernels.contains(name_of(node));
}

Values define_for_cuda(Builder& b, const Node& node, const Expansion& standard) {
  static const std::map<std::string, Expansion> kOwn{{"ChannelMoments", channel_moments},
                                                     {"CrossEntropy", cross_entropy},
                                                     {"Random", random},
                                                     {"LayerNorm", norm},
                                                     {"LogSoftmax", softmax},
                                                     {"RMSNorm", norm},
                                                     {"Reduce", reduce},
                                                     {"ScatterElements", scatter_in_torch},
                                                     {"ScatterSlices", slices_as_elements},
                                                     {"Softmax", softmax}};
  static const std::set<std::string> kStandard{"ChannelSums",   "CrossEntropyGrad", "Dropout",
                                               "LayerNormGrad", "LogSoftmaxGrad",   "RMSNormGrad",
                                               "SoftmaxGrad",   "Triangle"};
  const std::string name = name_of(node);
  if (const auto own = kOwn.find(name); own != kOwn.end()) return own->second(b, node);
  unsupported_if(!kStandard.contains(name), "a GPU");
  return standard(b, node);
}

void require_cuda_kernels(Graph& graph, std::string_view op) {
  for (const Node* node : graph.nodes()) {
    // After a failed assertion the device is of no more use, so only eager's own become one.
    // One that is known to fail does so on the host.
    if (node->is("ortbridge.Assert") && !op.starts_with("aten._assert_async")) {
      unsupported_if(!node->has("fails"), "a GPU");
    }
    unsupported_if(!node->is_view() && !node->is_primitive() && !node->is("Constant") &&
                       !has_cuda_kernel(*node) && !is_positions(node->output()),
                   "a GPU");
  }
}

// Each Range counts from 0 in steps of 1.
bool is_positions(Value value) {
  return value.made_by("Range") != nullptr || (value.made_by("sizes") && value.numel() == 1);
}

}  // namespace ortbridge
