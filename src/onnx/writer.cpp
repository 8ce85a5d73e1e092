// Field numbers are those of onnx.proto.
#include "onnx/writer.h"

#include <set>
#include <stdexcept>

#include "onnx/protobuf.h"
#include "types/view_table.h"

namespace ortbridge::onnx {
namespace {

constexpr int kIrVersion = 10;

Message value_info(Value value, bool with_shape) {
  Message tensor;
  tensor.integer(1, static_cast<int>(value.dtype()));
  if (with_shape) {
    Message shape;
    for (const Size& size : value.shape()) {
      shape.message(1, size.is_constant() ? Message().integer(1, size.value())
                                          : Message().text(2, size.text()));
    }
    tensor.message(2, shape);
  }
  return Message().text(1, name_in_model(value)).message(2, Message().message(1, tensor));
}

Message initializer(const Node& constant) {
  Message tensor;
  for (const Size& size : constant.output().shape()) tensor.integer(1, size.value());
  return tensor.integer(2, static_cast<int>(constant.output().dtype()))
      .text(8, name_in_model(constant.output()))
      .text(9, constant.text("bytes"));
}

// Each writes a value and its AttributeType.
void put(Message& out, double value) { out.real(2, static_cast<float>(value)).integer(20, 1); }
void put(Message& out, int64_t value) { out.integer(3, value).integer(20, 2); }
void put(Message& out, const std::string& value) { out.text(4, value).integer(20, 3); }
void put(Message& out, const std::vector<float>& values) {
  for (const float value : values) out.real(7, value);
  out.integer(20, 6);
}
void put(Message& out, const Integers& values) {
  for (const int64_t value : values) out.integer(8, value);
  out.integer(20, 7);
}
void put(Message& out, const Shape& sizes) {
  for (const Size& size : sizes) out.integer(8, size.value());
  out.integer(20, 7);
}

Message node_message(const Node& node, std::set<std::string>& domains) {
  if (node.is_view() || node.is_primitive() || node.is("sizes")) {
    throw std::logic_error(node.op + " is still in a finished graph");
  }
  const size_t dot = node.op.rfind('.');
  const std::string type = node.op.substr(dot + 1);
  Message out;
  size_t given = node.inputs.size();
  while (given > 0 && !node.inputs[given - 1]) --given;
  for (size_t i = 0; i < given; ++i) out.text(1, name_in_model(node.inputs[i]));
  if (node.is_fused()) {
    for (Value earlier : node.after) out.text(1, name_in_model(earlier));
  }
  for (Value output : node.outputs) out.text(2, name_in_model(output));
  out.text(3, type + "_" + std::to_string(node.id)).text(4, type);
  for (const auto& [name, attribute] : node.attributes) {
    Message entry;
    entry.text(1, name);
    std::visit([&](const auto& value) { put(entry, value); }, attribute);
    out.message(5, entry);
  }
  if (dot != std::string::npos) out.text(7, *domains.insert(node.op.substr(0, dot)).first);
  return out;
}

}  // namespace

std::string name_in_model(Value value) {
  if (!value) return "";
  return value.name().empty() ? "_" + std::to_string(value.id()) : value.name();
}

std::string write_model(const Graph& graph, const std::vector<Node*>& order,
                        const WriterSettings& settings) {
  std::vector<bool> is_output(graph.value_count());
  for (Value output : graph.outputs()) is_output[output.id()] = true;

  Message body;
  std::set<std::string> domains;
  body.text(2, "main");
  for (const Node* node : order) {
    if (node->is("Constant")) {
      body.message(5, initializer(*node));
      continue;
    }
    body.message(1, node_message(*node, domains));
    for (Value output : node->outputs) {
      if (!is_output[output.id()]) body.message(13, value_info(output, settings.inner_shapes));
    }
  }
  for (Value input : graph.inputs()) {
    if (!input.name().empty()) body.message(11, value_info(input, true));
  }
  for (Value output : graph.outputs()) body.message(12, value_info(output, true));

  Message model;
  model.integer(1, kIrVersion).text(2, "ortbridge").message(7, body);
  model.message(8, Message().text(1, "").integer(2, kOpset));
  for (const std::string& domain : domains) {
    model.message(8, Message().text(1, domain).integer(2, domain == kDomain ? kDomainVersion : 1));
  }
  return model.bytes();
}

}  // namespace ortbridge::onnx
