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

#include "kernels/operator.h"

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

using Attribute = std::variant<int64_t, float, std::string, std::vector<int64_t>>;
using AttributeMap = std::map<std::string, Attribute>;
using Inputs = std::vector<std::optional<Array>>;

// Tasks are dealt to three workers in turn, on one thread, so a failure repeats.
std::vector<Array> run_kernel(const std::string& name, const AttributeMap& attributes,
                              const Inputs& inputs, int outputs = 1);

// Calls `check` once for each SIMD target that this processor runs.
void on_every_target(const std::function<void()>& check);

}  // namespace ortbridge::testing
