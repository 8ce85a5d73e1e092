#include "runtime/port.h"

namespace ortbridge::runtime {
namespace {

std::string onnx_name(ElementType type) {
  std::string name = name_of(type);
  if (name == "float32") return "float";
  if (name == "float64") return "double";
  if (name == "packed float4") return "float4e2m1";
  std::erase(name, '_');
  return name.substr(name.find(' ') + 1);
}

}  // namespace

Port::Port(std::string name, const OrtTypeInfo* info) : name(std::move(name)) {
  const OrtApi& ort = api();
  check(ort.GetOnnxTypeFromTypeInfo(info, &kind));
  const auto inner = [&](auto get, auto* outer) {
    return Port(this->name, create(get, ort.ReleaseTypeInfo, outer).get());
  };
  if (kind == ONNX_TYPE_TENSOR || kind == ONNX_TYPE_SPARSETENSOR) {
    read_tensor(info);
  } else if (kind == ONNX_TYPE_OPTIONAL) {
    const OrtOptionalTypeInfo* optional = nullptr;
    check(ort.CastTypeInfoToOptionalTypeInfo(info, &optional));
    *this = inner(ort.GetOptionalContainedTypeInfo, optional);
    is_optional = true;
  } else if (kind == ONNX_TYPE_SEQUENCE) {
    const OrtSequenceTypeInfo* sequence = nullptr;
    check(ort.CastTypeInfoToSequenceTypeInfo(info, &sequence));
    parts = {inner(ort.GetSequenceElementType, sequence)};
    // ONNX Runtime takes items of any shape.
    parts[0].sizes.reset();
  } else if (kind == ONNX_TYPE_MAP) {
    const OrtMapTypeInfo* map = nullptr;
    ElementType key{};
    check(ort.CastTypeInfoToMapTypeInfo(info, &map));
    check(ort.GetMapKeyType(map, &key));
    parts = {Port(this->name, key), inner(ort.GetMapValueType, map)};
    parts[1].sizes.reset();
  }
}

void Port::read_tensor(const OrtTypeInfo* info) {
  const OrtApi& ort = api();
  const OrtTensorTypeAndShapeInfo* tensor = nullptr;
  check(ort.CastTypeInfoToTensorInfo(info, &tensor));
  check(ort.GetTensorElementType(tensor, &type));
  if (!ort.TensorTypeAndShape_HasShape(tensor)) return;
  size_t rank = 0;
  check(ort.GetDimensionsCount(tensor, &rank));
  std::vector<const char*> names(rank);
  check(ort.GetDimensions(tensor, sizes.emplace(rank).data(), rank));
  check(ort.GetSymbolicDimensions(tensor, names.data(), rank));
  size_names.assign(names.begin(), names.end());
}

std::string Port::description() const {
  switch (kind) {
    case ONNX_TYPE_TENSOR:
      return "a tensor of " + name_of(type);
    case ONNX_TYPE_SEQUENCE:
      return "a sequence";
    case ONNX_TYPE_MAP:
      return "a map";
    case ONNX_TYPE_SPARSETENSOR:
      return "a sparse tensor";
    default:
      return "an opaque value";
  }
}

std::string Port::onnx_type() const {
  std::string text = "opaque";
  if (kind == ONNX_TYPE_TENSOR) text = "tensor(" + onnx_name(type) + ")";
  if (kind == ONNX_TYPE_SPARSETENSOR) text = "sparse_tensor(" + onnx_name(type) + ")";
  if (kind == ONNX_TYPE_SEQUENCE) text = "seq(" + parts[0].onnx_type() + ")";
  if (kind == ONNX_TYPE_MAP)
    text = "map(" + onnx_name(parts[0].type) + "," + parts[1].onnx_type() + ")";
  return is_optional ? "optional(" + text + ")" : text;
}

}  // namespace ortbridge::runtime
