#include "ops/registry.h"

namespace ortbridge {
namespace {

using aten::Argument;

std::map<std::string, Lower, std::less<>>& registry() {
  static std::map<std::string, Lower, std::less<>> lowerings;
  return lowerings;
}

template <class T>
const T& held(const Argument& argument, std::string_view name) {
  const T* value = std::get_if<T>(&argument.held);
  if (value == nullptr) throw Unsupported("this kind of `" + std::string(name) + "`");
  return *value;
}

Size size_in(const Argument& argument, std::string_view name) {
  if (const auto* flag = std::get_if<bool>(&argument.held)) return *flag ? 1 : 0;
  return held<Size>(argument, name);
}

double real_in(const Argument& argument, std::string_view name) {
  if (const auto* real = std::get_if<double>(&argument.held)) return *real;
  return static_cast<double>(size_in(argument, name).value());
}

}  // namespace

Call::Call(Builder& builder, const aten::Graph& graph, const aten::Node& node, const Values& values)
    : builder_(builder), graph_(graph), node_(node), values_(values) {}

bool Call::is(std::string_view name) const {
  return op().starts_with(name) && (op().size() == name.size() || op()[name.size()] == '.');
}

const Argument* Call::find(std::string_view name) const {
  for (const auto& [known, argument] : node_.arguments) {
    if (known == name) return &argument;
  }
  return nullptr;
}

const Argument& Call::argument(std::string_view name) const {
  const Argument* found = find(name);
  if (found == nullptr) throw Unsupported("an overload without `" + std::string(name) + "`");
  return *found;
}

bool Call::has(std::string_view name) const {
  const Argument* found = find(name);
  return found != nullptr && !std::holds_alternative<std::monostate>(found->held);
}

bool Call::is_tensor(std::string_view name) const {
  return has(name) && std::holds_alternative<aten::ValueId>(argument(name).held);
}

std::vector<Argument> Call::list(std::string_view name) const {
  const Argument& given = argument(name);
  if (!has(name)) return {};
  const auto* items = std::get_if<std::vector<Argument>>(&given.held);
  return items != nullptr ? *items : std::vector{given};
}

Value Call::tensor(std::string_view name) const {
  const Argument& given = argument(name);
  return has(name) ? values_.at(held<aten::ValueId>(given, name).index) : Value();
}

Values Call::tensors(std::string_view name) const {
  Values tensors;
  for (const Argument& item : list(name)) {
    const bool absent = std::holds_alternative<std::monostate>(item.held);
    tensors.push_back(absent ? Value() : values_.at(held<aten::ValueId>(item, name).index));
  }
  return tensors;
}

Operand Call::operand(std::string_view name) const {
  if (is_tensor(name)) return tensor(name);
  const Argument& given = argument(name);
  if (const auto* real = std::get_if<double>(&given.held)) return *real;
  return size_in(given, name);
}

Value Call::operand(std::string_view name, DType dtype) const {
  return builder_.tensor(operand(name), dtype);
}

bool Call::flag(std::string_view name) const { return integer(name) != 0; }
int64_t Call::integer(std::string_view name) const { return size(name).value(); }
double Call::real(std::string_view name) const { return real_in(argument(name), name); }
Size Call::size(std::string_view name) const { return size_in(argument(name), name); }

Shape Call::sizes(std::string_view name) const {
  Shape sizes;
  for (const Argument& item : list(name)) sizes.push_back(size_in(item, name));
  return sizes;
}

Integers Call::integers(std::string_view name) const {
  Integers integers;
  for (const Size& size : sizes(name)) integers.push_back(size.value());
  return integers;
}

std::vector<double> Call::reals(std::string_view name) const {
  std::vector<double> reals;
  for (const Argument& item : list(name)) reals.push_back(real_in(item, name));
  return reals;
}

const std::string& Call::text(std::string_view name) const {
  return held<std::string>(argument(name), name);
}

DType Call::dtype(std::string_view name) const { return held<DType>(argument(name), name); }

const aten::Variable& Call::traced(std::string_view name) const {
  return graph_.values.at(held<aten::ValueId>(argument(name), name).index);
}

const aten::Variable& Call::traced_result(size_t index) const {
  return graph_.values.at(node_.results.at(index));
}

Lowering::Lowering(std::initializer_list<const char*> ops, const Lower& lower) {
  for (const char* op : ops) {
    if (registry().emplace(op, lower).second) continue;
    // This runs while the library loads, where an exception would end the process.
    registry()[op] = [](Builder&, const Call& call) -> Values {
      throw std::logic_error(call.op() + " has two lowerings");
    };
  }
}

const Lower* find_lowering(std::string_view op) {
  auto found = registry().find(op);
  if (found == registry().end()) found = registry().find(op.substr(0, op.rfind('.')));
  return found == registry().end() ? nullptr : &found->second;
}

std::vector<std::string> lowered_operators() {
  std::vector<std::string> names;
  for (const auto& [name, lower] : registry()) names.push_back(name);
  return names;
}

}  // namespace ortbridge
