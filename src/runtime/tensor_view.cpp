#include "runtime/tensor_view.h"

#include <algorithm>
#include <utility>

namespace ortbridge::runtime {
namespace {

struct TypeEntry {
  const char* name;
  uint8_t code;
  uint8_t bits;  // 0 if PyTorch has no such tensors.
};

// Indexed by ONNX's number for the type.
constexpr TypeEntry kTypes[] = {
    {"undefined"},
    {"float32", kDLFloat, 32},
    {"uint8", kDLUInt, 8},
    {"int8", kDLInt, 8},
    {"uint16", kDLUInt, 16},
    {"int16", kDLInt, 16},
    {"int32", kDLInt, 32},
    {"int64", kDLInt, 64},
    {"string"},
    {"bool", kDLBool, 8},
    {"float16", kDLFloat, 16},
    {"float64", kDLFloat, 64},
    {"uint32", kDLUInt, 32},
    {"uint64", kDLUInt, 64},
    {"complex64", kDLComplex, 64},
    {"complex128", kDLComplex, 128},
    {"bfloat16", kDLBfloat, 16},
    {"float8_e4m3fn", kDLFloat8_e4m3fn, 8},
    {"float8_e4m3fnuz", kDLFloat8_e4m3fnuz, 8},
    {"float8_e5m2", kDLFloat8_e5m2, 8},
    {"float8_e5m2fnuz", kDLFloat8_e5m2fnuz, 8},
    {"packed uint4"},
    {"packed int4"},
    {"packed float4"},
};

const TypeEntry& entry(ElementType type) {
  return kTypes[static_cast<size_t>(type) < std::size(kTypes) ? type : 0];
}

int64_t multiply(int64_t a, int64_t b) {
  int64_t product = 0;
  if (b < 0 || __builtin_mul_overflow(a, b, &product)) [[unlikely]]
    throw std::runtime_error("ortbridge: a tensor's size is negative or overflows 64 bits");
  return product;
}

// All but the device.
TensorView memory_of(OrtValue* value) {
  TensorView view;
  const int64_t* sizes = nullptr;
  size_t rank = 0;
  check(api().GetTensorElementTypeAndShapeDataReference(value, &view.type, &sizes, &rank));
  check(api().GetTensorMutableData(value, &view.data));
  view.sizes = {sizes, rank};
  return view;
}

DLDevice device_of(const OrtValue* value) {
  const OrtMemoryInfo* info = nullptr;
  check(api().GetTensorMemoryInfo(value, &info));
  OrtMemoryInfoDeviceType type{};
  api().MemoryInfoGetDeviceType(info, &type);
  if (type == OrtMemoryInfoDeviceType_CPU) return kHost;
  DLDevice device{kDLCUDA, 0};
  check(api().MemoryInfoGetId(info, &device.device_id));
  return device;
}

}  // namespace

size_t size_of(ElementType type) { return entry(type).bits / 8; }

std::string name_of(ElementType type) { return entry(type).name; }

ElementType element_type(DLDataType type) {
  for (size_t i = 1; type.lanes == 1 && i < std::size(kTypes); ++i) {
    if (kTypes[i].code == type.code && kTypes[i].bits == type.bits) return ElementType(i);
  }
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

DLDataType dlpack_type(ElementType type) { return {entry(type).code, entry(type).bits, 1}; }

int64_t TensorView::numel() const {
  if (std::ranges::find(sizes, 0) != sizes.end()) return 0;
  int64_t count = 1;
  for (int64_t size : sizes) count = multiply(count, size);
  return count;
}

size_t TensorView::bytes() const { return multiply(numel(), size_of(type)); }

bool TensorView::is_dense() const {
  int64_t expected = 1;
  for (size_t d = strides.size(); d-- > 0;) {
    if (sizes[d] != 1 && strides[d] != expected) return numel() == 0;
    expected *= sizes[d];
  }
  return true;
}

OrtValues::~OrtValues() {
  for (OrtValue* value : values_) {
    if (value != nullptr) api().ReleaseValue(value);
  }
}

void OrtValues::set(size_t i, const TensorView& view) {
  if (values_[i] != nullptr) {
    const TensorView held = memory_of(values_[i]);
    if (held.data == view.data && held.type == view.type &&
        std::ranges::equal(held.sizes, view.sizes)) {
      return;
    }
    api().ReleaseValue(std::exchange(values_[i], nullptr));
  }
  // PyTorch gives an empty tensor no address, and ONNX Runtime wants one.
  alignas(64) static char nowhere;
  check(api().CreateTensorWithDataAsOrtValue(
      memory_info(view.device), view.data != nullptr ? view.data : &nowhere, view.bytes(),
      view.sizes.data(), view.sizes.size(), view.type, &values_[i]));
}

TensorView OrtValues::view(size_t i) const {
  TensorView view = memory_of(values_[i]);
  view.device = device_of(values_[i]);
  return view;
}

std::shared_ptr<void> OrtValues::take(size_t i) {
  return std::shared_ptr<OrtValue>(std::exchange(values_[i], nullptr), api().ReleaseValue);
}

}  // namespace ortbridge::runtime
