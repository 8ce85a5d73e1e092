#include "passes/legalize/widen_dtypes.h"

#include <algorithm>
#include <sstream>

#include "passes/pattern.h"

namespace ortbridge {
namespace {

// The CPU kernels of every supported ONNX Runtime. An operator that is not listed takes any dtype.
struct Kernels {
  const char* ops;
  // Letters of kLetters, which stand for kDTypes in order.
  std::string_view dtypes;
  // Which inputs are of the operator's dtype.
  size_t first_input = 0;
  size_t input_count = 8;
  // Whether output 0 is too.
  bool result = true;
};

constexpr std::string_view kLetters = "fdhBliscub";
constexpr Kernels kKernels[] = {
    {"Abs Add Div Mod Mul Sub", "fdliscu"},
    {"Neg", "fdlisc"},
    {"Max Min Clip", "fdlicu"},
    {"Equal", "fdliscub", 0, 2, false},
    {"Less LessOrEqual Greater", "fdliscu", 0, 2, false},
    {"ArgMax ArgMin", "fdlicu", 0, 1, false},
    {"NonZero", "fliub", 0, 1, false},
    {"Where", "fdliu", 1, 2},
    {"Expand", "fdhliscub", 0, 1},
    {"Trilu", "fdlb", 0, 1},
    {"Range", "fdlis"},
    {"Pad", "fdlicub"},
    {"ReduceMax ReduceMin", "fdlicu", 0, 1},
    {"CumSum TopK ReduceSum ReduceProd ReduceMean ReduceL1", "fdli", 0, 1},
    {"MatMul", "fdli"},
    {"MaxPool", "fdcu"},
    {"Resize", "ficu", 0, 1},
    {"Gemm Softmax LogSoftmax LayerNormalization GridSample", "fd"},
    {"Conv ConvTranspose AveragePool", "f"},
};

const Kernels* kernels_of(const std::string& op) {
  static const auto kByOp = [] {
    std::map<std::string, const Kernels*> by_op;
    for (const Kernels& kernels : kKernels) {
      std::istringstream names(kernels.ops);
      for (std::string name; names >> name;) by_op[name] = &kernels;
    }
    return by_op;
  }();
  const auto found = kByOp.find(op);
  return found != kByOp.end() ? found->second : nullptr;
}

// The first of `dtype` and the dtypes that hold all its values to be among `letters`.
DType nearest(DType dtype, std::string_view letters) {
  using enum DType;
  std::vector<DType> candidates{dtype};
  if (is_half(dtype)) candidates = {dtype, float32};
  if (dtype == boolean) candidates = {dtype, uint8, int32, int64, float32};
  if (is_integer(dtype) && size_of(dtype) < 4) candidates = {dtype, int32, int64, float32};
  if (dtype == int32) candidates = {dtype, int64, float64};
  for (const DType candidate : candidates) {
    const auto place = std::ranges::find(kDTypes, candidate) - std::begin(kDTypes);
    if (letters.find(kLetters.at(place)) != std::string_view::npos) return candidate;
  }
  throw Unsupported(std::string(name_of(dtype)));
}

Value cast(Builder& b, Value x, DType dtype) {
  return b.onnx("Cast", {x}, {dtype, x.shape()}, {{"to", static_cast<int64_t>(dtype)}});
}

Values widened_node(Builder& b, const Node& node) {
  const Kernels* kernels = kernels_of(node.name());
  if (kernels == nullptr) return {};
  const DType dtype = node.input(kernels->first_input).dtype();
  const DType wide = nearest(dtype, kernels->dtypes);
  if (wide == dtype) return {};
  Values inputs = node.inputs;
  for (size_t i = kernels->first_input; i < kernels->first_input + kernels->input_count; ++i) {
    if (node.input(i) && node.input(i).dtype() == dtype) inputs[i] = cast(b, inputs[i], wide);
  }
  std::vector<Type> types = node.output_types();
  if (kernels->result) types[0].dtype = wide;
  Values results = b.graph().add(node.op, inputs, types, node.attributes).outputs;
  if (kernels->result) results[0] = cast(b, results[0], dtype);
  return results;
}

}  // namespace

void widen_dtypes(Graph& graph) { rewrite_nodes(graph, widened_node); }

}  // namespace ortbridge
