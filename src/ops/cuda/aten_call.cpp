// An ATen node as a call of the same operator in PyTorch.
#include <algorithm>
#include <bit>

#include "ir/window.h"
#include "ops/cuda/torch_call.h"
#include "ops/registry.h"

namespace ortbridge {
namespace {

using aten::Argument;
using Kind = aten::Variable::Kind;

const Integers kChannelsLast{0, 2, 3, 1};

// Tensor cores convolve 16-bit images channels-last, and cuDNN would convert each operand and each
// result. So the images stay that way through the operators that keep their operands' format.
bool prefers_channels_last(const aten::Graph& graph, const aten::Node& node) {
  constexpr std::string_view kKeepers[] = {"aten.convolution", "aten.max_pool2d", "aten.avg_pool2d",
                                           "aten.upsample_nearest2d", "aten.upsample_bilinear2d"};
  const auto is_op = [&](std::string_view name) { return node.op.starts_with(name); };
  const auto* first = std::get_if<aten::ValueId>(&node.arguments.at(0).second.held);
  return first != nullptr && std::ranges::any_of(kKeepers, is_op) &&
         is_half(graph.values[first->index].type.dtype);
}

// What stands between the brackets of "List[int]", if the type is of that kind.
std::optional<std::string_view> inside(std::string_view type, std::string_view kind) {
  if (!type.starts_with(kind)) return std::nullopt;
  return type.substr(kind.size() + 1, type.size() - kind.size() - 2);
}

class Caller {
 public:
  Caller(Builder& b, const aten::Graph& graph, const aten::Node& node, const Values& values)
      : b_(b),
        graph_(graph),
        node_(node),
        values_(values),
        call_(b, node.op),
        channels_last_(prefers_channels_last(graph, node)) {}

  Values run() {
    const auto& [parameters, returns, draws_numbers] = node_.schema;
    unsupported_if(node_.barrier || node_.kind != aten::Node::Kind::operation ||
                       returns.size() != node_.results.size(),
                   "a call of this kind");
    for (size_t i = 0; i < parameters.size(); ++i) add(parameters[i], node_.arguments.at(i).second);
    for (size_t i = 0; i < returns.size(); ++i) add_result(returns[i], node_.results[i]);
    Values results = call_.emit(draws_numbers);
    // Tracing knows the numbers among the results.
    for (Value& result : results) result = result ? result : b_.tensor(0, DType::int64);
    return results;
  }

 private:
  bool is_image(const aten::Variable& value) const {
    return channels_last_ && value.type.shape.size() == kChannelsLast.size();
  }

  void add(std::string_view type, const Argument& argument) {
    const auto& held = argument.held;
    const bool is_none = std::holds_alternative<std::monostate>(held);
    if (const auto given = inside(type, "Optional")) {
      if (is_none) return void(call_.none());
      call_.some();
      return add(*given, argument);
    }
    if (const auto item_type = inside(type, "List")) {
      const auto* items = std::get_if<std::vector<Argument>>(&held);
      call_.list(items != nullptr ? items->size() : 1);
      for (const Argument& item : items != nullptr ? *items : std::vector{argument}) {
        add(*item_type, item);
      }
      return;
    }
    const auto* size = std::get_if<Size>(&held);
    const auto* flag = std::get_if<bool>(&held);
    const auto* real = std::get_if<double>(&held);
    const bool is_whole = type == "int" || type == "SymInt" || type == "bool";
    if (type == "Tensor" && is_none) {
      call_.undefined();
    } else if (type == "Tensor" && std::holds_alternative<aten::ValueId>(held)) {
      add_tensor(std::get<aten::ValueId>(held).index);
    } else if (is_whole && (size != nullptr || flag != nullptr)) {
      call_.number(size != nullptr ? *size : Size(*flag));
    } else if (type == "float" && (real != nullptr || size != nullptr)) {
      call_.number(std::bit_cast<int64_t>(real != nullptr ? *real : double(size->value())));
    } else if (type == "str" && std::holds_alternative<std::string>(held)) {
      call_.text(std::get<std::string>(held));
    } else if (type == "ScalarType" && std::holds_alternative<DType>(held)) {
      call_.dtype(std::get<DType>(held));
    } else {
      throw Unsupported("an argument of type " + std::string(type));
    }
  }

  void add_tensor(int id) {
    const aten::Variable& traced = graph_.values[id];
    if (traced.is_handle) return void(call_.handle(values_[id]));
    call_.tensor(values_[id],
                 is_image(traced)
                     ? permuted(dense_strides(permuted(traced.type.shape, kChannelsLast)),
                                inverse_permutation(kChannelsLast))
                     : traced.traced_strides);
  }

  void add_result(const std::string& type, int id) {
    if (type != "Tensor") {
      // Only these come through PyTorch's C interface: see ort_ops/cuda/torch_api.cpp.
      unsupported_if(!node_.op.starts_with("aten._scaled_dot_product_"),
                     "a result that is no tensor");
      call_.result(Boxed::unused_number);
    } else if (id < 0) {
      call_.result(Boxed::unused_tensor);
    } else if (const aten::Variable& traced = graph_.values[id]; traced.is_handle) {
      call_.result(Boxed::handle);
    } else {
      call_.result(traced.type, is_image(traced) ? kChannelsLast
                                                 : memory_order(traced.type.shape, traced.strides));
    }
  }

  Builder& b_;
  const aten::Graph& graph_;
  const aten::Node& node_;
  const Values& values_;
  TorchCall call_;
  bool channels_last_;
};

// These exist only on a GPU, where an operator whose lowering declines is called in PyTorch.
const Lowering kAttention({"aten._scaled_dot_product_flash_attention.default",
                           "aten._scaled_dot_product_flash_attention_backward.default",
                           "aten._scaled_dot_product_efficient_attention",
                           "aten._scaled_dot_product_efficient_attention_backward",
                           "aten._scaled_dot_product_cudnn_attention",
                           "aten._scaled_dot_product_cudnn_attention_backward"},
                          [](Builder&, const Call&) -> Values {
                            throw Unsupported("providers other than CUDA");
                          });

}  // namespace

Values call_torch(Builder& b, const aten::Graph& graph, const aten::Node& node,
                  const Values& values) {
  return Caller(b, graph, node, values).run();
}

}  // namespace ortbridge
