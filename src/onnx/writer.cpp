// Field numbers are those of onnx.proto.
#include "onnx/writer.h"

#include <algorithm>
#include <cctype>
#include <set>
#include <stdexcept>

#include "onnx/protobuf.h"
#include "schema/cuda_nodes.h"
#include "schema/view_table.h"

namespace ortbridge::onnx {
namespace {

constexpr int kIrVersion = 10;

// Before 22, shape inference for a pool with `ceil_mode` is wrong. At 22, the CUDA provider has no
// MaxPool. The two differ in nothing else that we use.
bool has_pool_that_rounds_up(const std::vector<Node*>& order) {
  return std::ranges::any_of(order, [](const Node* node) {
    const auto has_one = [](const auto& region) { return has_pool_that_rounds_up(region->order); };
    return (!node->is_fused() && node->integer("ceil_mode", 0) != 0) ||
           std::ranges::any_of(node->regions, has_one);
  });
}
int opset_for(const std::vector<Node*>& order) { return has_pool_that_rounds_up(order) ? 22 : 21; }

// The names in one graph. ONNX forbids a region a name that an outer graph has too.
struct Scope {
  std::string prefix;
  // In ONNX a region reads the outer values of these names in the place of its last inputs.
  std::vector<std::string> captured;

  // Negative for a value that is not captured.
  int64_t place_of(Value value) const {
    if (captured.empty() || value.producer() != nullptr) return -1;
    const Values& inputs = value.graph().inputs();
    return std::ssize(captured) - (inputs.end() - std::ranges::find(inputs, value));
  }
  bool captures(Value value) const { return place_of(value) >= 0; }
  std::string operator()(Value value) const {
    if (!value) return "";
    if (const int64_t place = place_of(value); place >= 0) return captured.at(place);
    return prefix + (value.name().empty() ? "_" + std::to_string(value.id()) : value.name());
  }
};

std::string size_name(const Size& size, const WriterSettings& settings) {
  std::string result;
  std::string word;
  for (const char c : size.text() + ' ') {
    if (std::isalnum(static_cast<unsigned char>(c)) != 0) {
      word += c;
      continue;
    }
    const auto found = settings.size_names.find(word);
    result += (found != settings.size_names.end() ? found->second : word) + c;
    word.clear();
  }
  result.pop_back();
  return result;
}

Message value_info(Value value, bool with_shape, const WriterSettings& settings,
                   const Scope& name_of) {
  Message tensor;
  tensor.integer(1, static_cast<int>(value.dtype()));
  if (with_shape) {
    Message shape;
    for (const Size& size : value.shape()) {
      shape.message(1, size.is_constant() ? Message().integer(1, size.value())
                                          : Message().text(2, size_name(size, settings)));
    }
    tensor.message(2, shape);
  }
  return Message().text(1, name_of(value)).message(2, Message().message(1, tensor));
}

// A TensorProto, but for its contents.
Message tensor_heading(Value value, const Scope& name_of = {}) {
  Message tensor;
  for (const Size& size : value.shape()) tensor.integer(1, size.value());
  return tensor.integer(2, static_cast<int>(value.dtype())).text(8, name_of(value));
}

// Each writes a value and its AttributeType.
void put(Message& out, double value) { out.real(2, static_cast<float>(value)).integer(20, 1); }
void put(Message& out, int64_t value) { out.integer(3, value).integer(20, 2); }
void put(Message& out, const std::string& value) { out.text(4, value).integer(20, 3); }
void put(Message& out, const Integers& values) {
  for (const int64_t value : values) out.integer(8, value);
  out.integer(20, 7);
}
void put(Message& out, const Shape& sizes) {
  for (const Size& size : sizes) out.integer(8, size.value());
  out.integer(20, 7);
}

void put(Message& out, const std::vector<double>& values) {
  for (const double value : values) out.real(7, static_cast<float>(value));
  out.integer(20, 6);
}
void put(Message& out, const std::vector<std::string>& values) {
  for (const std::string& value : values) out.text(9, value);
  out.integer(20, 8);
}

std::string decoded(const std::string& hex) {
  std::string bytes;
  for (size_t i = 0; i < hex.size(); i += 2) {
    bytes.push_back(static_cast<char>(std::stoi(hex.substr(i, 2), nullptr, 16)));
  }
  return bytes;
}

Message graph_message(const Graph& graph, const std::vector<Node*>& order,
                      const WriterSettings& settings, const std::vector<StoredTensor>& stored,
                      const Scope& name_of, std::set<std::string>& domains);

Message node_message(const Node& node, const WriterSettings& settings, const Scope& name_of,
                     bool on_gpu, std::set<std::string>& domains) {
  if (node.op->home == schema::compiler) {
    throw std::logic_error(node.name() + " is still in a finished graph");
  }
  const bool is_custom = node.is("Custom");
  const std::string full_name = is_custom ? node.text("type") : node.name();
  const size_t dot = full_name.rfind('.');
  const std::string type = full_name.substr(dot + 1);
  Message out;
  const bool branches = node.is("If");
  const size_t own = branches ? 1 : node.inputs.size() - node.integer("captured", 0);
  size_t given = own;
  while (given > 0 && !node.inputs[given - 1]) --given;
  for (size_t i = 0; i < given; ++i) out.text(1, name_of(node.inputs[i]));
  if (node.is_fused()) {
    for (Value earlier : node.after) out.text(1, name_of(earlier));
  }
  for (Value output : node.outputs) out.text(2, name_of(output));
  const std::string label = node.has("label") ? ": " + node.text("label") : "";
  const std::string own_name = name_of.prefix + type + "_" + std::to_string(node.id);
  out.text(3, own_name + label).text(4, type);
  for (const auto& [name, attribute] : node.attributes) {
    if (is_custom || name == "label" || name == "symbols" || name == "captured") continue;
    Message entry;
    entry.text(1, name);
    std::visit([&](const auto& value) { put(entry, value); }, attribute);
    out.message(5, entry);
  }
  if (is_custom) out.fields(decoded(node.text("attributes")));
  for (size_t i = 0; i < node.regions.size(); ++i) {
    const Region& region = *node.regions[i];
    const char* role = !branches ? "body" : i == 0 ? "then_branch" : "else_branch";
    Scope inner{own_name + '/' + role + '/'};
    for (size_t k = own; k < node.inputs.size(); ++k) {
      inner.captured.push_back(name_of(node.inputs[k]));
    }
    const Message body = graph_message(region.graph, region.order, settings, {}, inner, domains);
    out.message(5, Message().text(1, role).message(6, body).integer(20, 5));
  }
  if (dot != std::string::npos) {
    out.text(7, *domains.insert(on_gpu ? kCudaDomain : full_name.substr(0, dot)).first);
  }
  return out;
}

Message graph_message(const Graph& graph, const std::vector<Node*>& order,
                      const WriterSettings& settings, const std::vector<StoredTensor>& stored,
                      const Scope& name_of, std::set<std::string>& domains) {
  std::vector<bool> is_output(graph.value_count());
  for (Value output : graph.outputs()) is_output[output.id()] = true;
  std::vector<bool> is_stored(graph.value_count());
  for (const StoredTensor& tensor : stored) is_stored[tensor.value.id()] = true;

  Message body;
  body.text(2, name_of.prefix + "main");
  for (const Node* node : order) {
    if (node->is("Constant")) {
      body.message(5, tensor_heading(node->output(), name_of).text(9, node->text("bytes")));
      continue;
    }
    body.message(
        1, node_message(*node, settings, name_of, graph.target().has_cuda_kernels(), domains));
    for (Value output : node->outputs) {
      if (is_output[output.id()]) continue;
      body.message(13, value_info(output, settings.inner_shapes, settings, name_of));
    }
  }
  for (Value input : graph.inputs()) {
    if (input.name().empty() || is_stored[input.id()] || name_of.captures(input)) continue;
    body.message(11, value_info(input, true, settings, name_of));
  }
  for (Value output : graph.outputs())
    body.message(12, value_info(output, true, settings, name_of));
  return body;
}

}  // namespace

std::string encode_attributes(const std::map<std::string, AnyAttribute>& attributes) {
  Message node;
  for (const auto& [name, attribute] : attributes) {
    Message entry;
    entry.text(1, name);
    std::visit([&](const auto& value) { put(entry, value); }, attribute);
    node.message(5, entry);
  }
  return node.bytes();
}

uint64_t byte_count(const Type& type) { return product(type.shape).value() * size_of(type.dtype); }

std::string write_model(const Graph& graph, const std::vector<Node*>& order,
                        const WriterSettings& settings) {
  return write_model_in_pieces(graph, order, settings, {}, "")[0];
}

// The graph is the model's last field, its stored tensors are the graph's, and bytes are a
// tensor's.
std::vector<std::string> write_model_in_pieces(const Graph& graph, const std::vector<Node*>& order,
                                               const WriterSettings& settings,
                                               const std::vector<StoredTensor>& stored,
                                               const std::string& external_file) {
  std::set<std::string> domains;
  const Message body = graph_message(graph, order, settings, stored, {}, domains);
  uint64_t length = body.bytes().size();
  std::vector<std::string> pieces(1);
  for (const auto& [value, offset] : stored) {
    const uint64_t bytes = byte_count(value.type());
    Message tensor = tensor_heading(value);
    if (offset) {
      tensor.message(13, Message().text(1, "location").text(2, external_file))
          .message(13, Message().text(1, "offset").text(2, std::to_string(*offset)))
          .message(13, Message().text(1, "length").text(2, std::to_string(bytes)))
          .integer(14, 1);
    } else {
      tensor.announce(9, bytes);
    }
    const uint64_t following = offset ? 0 : bytes;
    pieces.push_back(Message().announce(5, tensor.bytes().size() + following).bytes() +
                     tensor.bytes());
    length += pieces.back().size() + following;
  }

  Message model;
  model.integer(1, kIrVersion).text(2, "ortbridge");
  model.message(8, Message().text(1, "").integer(2, opset_for(order)));
  for (const std::string& domain : domains) {
    model.message(8, Message().text(1, domain).integer(2, domain == kDomain ? kDomainVersion : 1));
  }
  pieces[0] = model.announce(7, length).bytes() + body.bytes();
  return pieces;
}

}  // namespace ortbridge::onnx
