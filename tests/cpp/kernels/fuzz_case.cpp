#include "fuzz_case.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <sstream>

namespace ortbridge::testing {
namespace {

constexpr int64_t kLeast = std::numeric_limits<int64_t>::min();
constexpr int64_t kGreatest = std::numeric_limits<int64_t>::max();
constexpr int64_t kExtremes[] = {kLeast,
                                 kLeast + 1,
                                 kGreatest,
                                 kGreatest - 1,
                                 int64_t{1} << 31,
                                 int64_t{1} << 32,
                                 int64_t{1} << 62,
                                 -(int64_t{1} << 31),
                                 (int64_t{1} << 31) - 1,
                                 (int64_t{1} << 32) + 1};
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int64_t kMostElements = 8192;

float as_float(int64_t value) {
  if (value == kLeast) return std::nanf("");
  if (value == kLeast + 1) return -kInfinity;
  if (value == kGreatest) return kInfinity;
  return value == kGreatest - 1 ? std::numeric_limits<float>::max() : static_cast<float>(value) / 2;
}

void fill(const Array& buffer, const std::vector<int64_t>& values) {
  const size_t width = size_of(buffer.dtype);
  const int64_t count = buffer.numel();
  for (int64_t i = 0; i < count; ++i) {
    int64_t value = values.empty() ? 0 : values[i % values.size()];
    if (buffer.dtype == DType::float32) {
      buffer.as<float>()[i] = as_float(value);
    } else if (buffer.dtype == DType::float64) {
      buffer.as<double>()[i] = as_float(value);
    } else {
      if (buffer.dtype == DType::boolean) value &= 1;
      std::memcpy(buffer.as<char>() + i * width, &value, width);
    }
  }
}

std::ostream& operator<<(std::ostream& out, const std::vector<int64_t>& values) {
  out << "[";
  for (size_t i = 0; i < values.size(); ++i) out << (i > 0 ? ", " : "") << values[i];
  return out << "]";
}

// A huge size is kept only in an empty tensor, where it costs nothing but may overflow.
bool is_affordable(const Operand& operand) {
  if (operand.shape.size() > kMaxRank) return false;
  double elements = 1;
  for (int64_t size : operand.shape) elements *= static_cast<double>(size);
  return elements <= kMostElements;
}

}  // namespace

Array Operand::build() const {
  const Dims sizes{std::span(shape)};
  const int rank = sizes.size();
  const Layout used = rank == 0 || sizes.product() == 0 ? Layout::dense : layout;
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (used == Layout::reversed) std::ranges::reverse(order);
  if (used == Layout::channels_last && rank > 2)
    std::rotate(&order[1], &order[2], order.data() + rank);

  Dims strides = sizes;
  uint64_t stride = used == Layout::gaps ? 2 : used == Layout::repeated ? 0 : 1;
  uint64_t last = 0;
  for (int i = rank - 1; i >= 0; --i) {
    strides[order[i]] = static_cast<int64_t>(stride);
    last += (sizes[order[i]] - 1) * stride;
    stride = std::max<uint64_t>(1, stride * sizes[order[i]] + (used == Layout::gaps ? 1 : 0));
  }
  Array array = Array::empty(dtype, {sizes.product() == 0 ? 0 : static_cast<int64_t>(last + 1)});
  fill(array, values);
  array.shape = sizes;
  array.strides = sizes.product() == 0 ? kernels::dense_strides(sizes) : strides;
  return array;
}

FuzzCase FuzzCase::from(const Example& example) {
  FuzzCase call{example.attributes, {}, example.outputs};
  for (const auto& input : example.inputs) {
    Operand& operand = call.operands.emplace_back();
    operand.present = input.has_value();
    if (!input) continue;
    operand.dtype = input->dtype;
    operand.shape.assign(input->shape.begin(), input->shape.end());
    // Indices and sizes matter to a kernel's checks. Other values do not.
    if (input->dtype == DType::int64 && input->is_dense()) {
      const auto* first = input->as<int64_t>();
      operand.values.assign(first, first + std::min<int64_t>(input->numel(), 16));
    }
  }
  return call;
}

Inputs FuzzCase::build() const {
  Inputs inputs(operands.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    if (operands[i].present) inputs[i] = operands[i].build();
  }
  return inputs;
}

std::string FuzzCase::describe() const {
  std::ostringstream out;
  for (const auto& [name, attribute] : attributes) {
    out << name << "=";
    std::visit([&](const auto& value) { out << value << "  "; }, attribute);
  }
  for (const Operand& operand : operands) {
    out << "\n  ";
    if (!operand.present) {
      out << "absent";
      continue;
    }
    out << name_of(operand.dtype) << operand.shape << " strides "
        << to_string(operand.build().strides) << " values " << operand.values;
  }
  out << "\n  " << outputs << " outputs\n";
  return out.str();
}

void Mutator::learn(const AttributeMap& asked, const std::string& message) {
  asked_.insert(asked.begin(), asked.end());
  std::istringstream stream(message);
  for (std::string word; stream >> word;) {
    const bool plain = word.find_first_of("'[],") == std::string::npos;
    if (plain && std::ranges::find(words_, word) == words_.end()) words_.push_back(word);
  }
}

int64_t Mutator::size() {
  static constexpr int64_t kSizes[] = {0, 1, 1, 1,  2,  2,  2,  3,  3,  4,
                                       5, 7, 8, 15, 16, 17, 33, 64, 65, 130};
  return below(40) == 0 ? int64_t{1} << (31 + below(32)) : any_of(kSizes);
}

int64_t Mutator::integer() {
  if (below(5) == 0) return any_of(kExtremes);
  return below(2) == 0 ? size() : static_cast<int64_t>(below(8)) - 3;
}

void Mutator::change_list(std::vector<int64_t>& list, int64_t value) {
  switch (list.empty() ? below(2) : below(6)) {
    case 0:
      list.insert(list.begin() + static_cast<ptrdiff_t>(below(list.size() + 1)), value);
      break;
    case 1:
      list.assign(below(10) == 0 ? below(2 * size_t{kMaxRank}) : below(5), value);
      break;
    case 2:
      list.erase(list.begin() + static_cast<ptrdiff_t>(below(list.size())));
      break;
    case 3:
      std::swap(any_of(list), any_of(list));
      break;
    default:
      any_of(list) = value;
  }
}

void Mutator::change_text(std::string& text) {
  const std::string word = below(3) == 0 ? std::to_string(integer()) : any_of(words_);
  const size_t at = below(text.size() + 1);
  const size_t begin = at == 0 ? 0 : text.find_last_of(" ;\n", at - 1) + 1;
  const size_t end = std::min(text.find_first_of(" ;\n", at), text.size());
  switch (below(6)) {
    case 0:
      text.insert(at, text.substr(below(text.size() + 1), below(40)));
      break;
    case 1:
      text.erase(at, 1 + below(8));
      break;
    default:
      text.replace(begin, end - begin, word);
  }
}

void Mutator::change_attribute(FuzzCase& call) {
  static constexpr float kReals[] = {0,      1,      -1,        0.5F,       1e-5F, 1e30F,
                                     -1e30F, 1e-42F, kInfinity, -kInfinity, NAN};
  if (asked_.empty()) return;
  const auto& [name, blank] = any_of(asked_);
  Attribute& attribute = call.attributes.try_emplace(name, blank).first->second;
  if (below(10) == 0) {
    call.attributes.erase(name);
  } else if (auto* number = std::get_if<int64_t>(&attribute)) {
    *number = integer();
  } else if (auto* real = std::get_if<float>(&attribute)) {
    *real = any_of(kReals);
  } else if (auto* text = std::get_if<std::string>(&attribute)) {
    change_text(*text);
  } else {
    change_list(std::get<std::vector<int64_t>>(attribute), integer());
  }
}

void Mutator::change_operand(FuzzCase& call) {
  Operand& operand = any_of(call.operands);
  switch (below(10)) {
    case 0:
      operand.dtype = below(2) == 0 ? DType::int64 : any_of(kDTypes);
      break;
    case 1:
      operand.present = !operand.present;
      break;
    case 2:
      operand.shape = any_of(call.operands).shape;
      break;
    case 3:
    case 4:
      operand.layout =
          static_cast<Operand::Layout>(below(static_cast<size_t>(Operand::Layout::count)));
      break;
    case 5:
    case 6:
      change_list(operand.values, integer());
      break;
    default:
      change_list(operand.shape, size());
  }
}

void Mutator::change_all_operands(FuzzCase& call) {
  const Operand model = any_of(call.operands);
  const int64_t old_size = model.shape.empty() ? 1 : any_of(model.shape);
  const int64_t new_size = size();
  const DType dtype = any_of(kDTypes);
  const size_t change = below(6);
  for (Operand& operand : call.operands) {
    if (change == 0) {
      if (operand.dtype == model.dtype) operand.dtype = dtype;
    } else if (change == 1) {
      if (operand.shape.size() == model.shape.size())
        operand.shape.insert(operand.shape.begin(), new_size);
    } else {
      std::ranges::replace(operand.shape, old_size, new_size);
    }
  }
}

FuzzCase Mutator::mutate(FuzzCase start) {
  for (size_t changes = 1 + below(3); changes > 0; --changes) {
    FuzzCase call = start;
    const size_t kind = call.operands.empty() ? 0 : below(16);
    if (kind == 0) {
      call.operands.push_back(call.operands.empty() ? Operand{.shape = {2, 2}}
                                                    : any_of(call.operands));
    } else if (kind == 1) {
      call.outputs = 1 + static_cast<int>(below(4));
      if (below(2) == 0) call.operands.pop_back();
    } else if (kind < 6) {
      change_attribute(call);
    } else if (kind < 12) {
      change_operand(call);
    } else {
      change_all_operands(call);
    }
    if (std::ranges::all_of(call.operands, is_affordable)) start = std::move(call);
  }
  return start;
}

}  // namespace ortbridge::testing
