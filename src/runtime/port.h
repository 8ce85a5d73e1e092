// An input or output of a model.
#pragma once

#include <optional>

#include "runtime/tensor_view.h"

namespace ortbridge::runtime {

struct Port {
  Port(std::string name, const OrtTypeInfo* info);

  std::string name;
  // The rest describes the value, if there is one.
  bool is_optional = false;
  ONNXType kind = ONNX_TYPE_UNKNOWN;
  // Of a tensor.
  ElementType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::optional<std::vector<int64_t>> sizes;  // -1 is a free size. Nothing if the rank is free.
  std::vector<std::string> size_names;
  // A sequence has one, for its items. A map has one for its keys and one for its values.
  std::vector<Port> parts;

  bool is_torch_tensor() const { return kind == ONNX_TYPE_TENSOR && size_of(type) != 0; }
  // Such as "a tensor of float32" or "a sequence".
  std::string description() const;
  // As ONNX writes it, such as "seq(tensor(float))".
  std::string onnx_type() const;

 private:
  Port(std::string name, ElementType type)
      : name(std::move(name)), kind(ONNX_TYPE_TENSOR), type(type) {}
  void read_tensor(const OrtTypeInfo* info);
};

}  // namespace ortbridge::runtime
