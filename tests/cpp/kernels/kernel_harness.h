// Runs a kernel with no ONNX Runtime around it, so that tests can choose its SIMD target.
#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "kernels/core/operator.h"

namespace ortbridge::testing {

using kernels::Dims;

// A tensor that owns exactly the memory it needs, so that a sanitizer sees any overrun.
struct Array : kernels::Tensor {
  std::shared_ptr<void> owner;

  // Filled with 0xFF bytes, which are NaN as floats.
  static Array empty(DType dtype, const Dims& shape);
  // float32 from a standard normal distribution.
  static Array random(const Dims& shape, unsigned seed);
  template <class T>
  static Array of(DType dtype, const Dims& shape, const std::vector<T>& values) {
    Array array = empty(dtype, shape);
    if (!values.empty()) std::memcpy(array.data, values.data(), values.size() * sizeof(T));
    return array;
  }

  template <class T = float>
  T& at(const Dims& index) const {
    int64_t offset = 0;
    for (int d = 0; d < index.size(); ++d) offset += index[d] * strides[d];
    return as<T>()[offset];
  }
  Array permuted(const Dims& order) const;
  Array narrowed(int axis, int64_t start, int64_t length) const;
};

// Cuts the elements to bfloat16's precision, and gives them as bfloat16 in the same layout.
Array cut_to_bfloat16(const Array& array);

using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>>;
using AttributeMap = std::map<std::string, Attribute>;
using Inputs = std::vector<std::optional<Array>>;

// Tasks are dealt to three workers in turn, on one thread, so a failure repeats. Under
// ThreadSanitizer each worker has a thread.
std::vector<Array> run_kernel(const std::string& name, const AttributeMap& attributes,
                              const Inputs& inputs, int outputs = 1);

// What a kernel gets when it asks for memory.
struct Memory {
  size_t most_bytes = size_t{1} << 30;
  unsigned char fill = 0xFF;
};

// Answers a kernel's lookups from a map, and notes each with a value of the type asked for.
class MapAttributes : public kernels::AttributeReader {
 public:
  explicit MapAttributes(const AttributeMap& map) : map_(map) {}
  std::optional<int64_t> integer(IntegerName name) const override;
  std::optional<float> real(RealName name) const override;
  std::optional<std::string> text(TextName name) const override;
  std::optional<std::vector<int64_t>> integers(IntegersName name) const override;
  const AttributeMap& asked() const { return asked_; }

 private:
  template <class T>
  std::optional<T> find(const char* name) const;
  const AttributeMap& map_;
  mutable AttributeMap asked_;
};

std::vector<Array> run_kernel(const kernels::Operator& op, const MapAttributes& attributes,
                              const Inputs& inputs, int outputs, Memory memory = {});

// A call that a test made, and that succeeded. The fuzzer starts from these.
struct Example {
  AttributeMap attributes;
  Inputs inputs;
  int outputs;
};

// The small calls made so far by name, by operator.
const std::multimap<std::string, Example>& examples();

// Calls `check` once for each SIMD target that this processor runs.
void on_every_target(const std::function<void()>& check);
// The same, and again without each of its extensions, so that each micro-kernel has a turn.
void on_every_kernel(const std::function<void()>& check);

}  // namespace ortbridge::testing
