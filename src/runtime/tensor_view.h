// A description of a tensor that someone else owns, and its passage to and from ONNX Runtime.
#pragma once

#include <span>
#include <string>

#include "runtime/engine.h"

namespace ortbridge::runtime {

// Numbered as DType is, so that a static_cast converts.
using ElementType = ONNXTensorElementDataType;

inline constexpr DLDevice kHost{kDLCPU, 0};

// The size is 0 for a type that PyTorch or ONNX lacks. The name is PyTorch's where it has one.
size_t size_of(ElementType type);
std::string name_of(ElementType type);
ElementType element_type(DLDataType type);
DLDataType dlpack_type(ElementType type);

struct TensorView {
  void* data = nullptr;
  ElementType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;  // In elements. Empty means dense.
  DLDevice device = kHost;

  // Both throw on overflow.
  int64_t numel() const;
  size_t bytes() const;
  bool is_dense() const;
};

// Values in the array form that a run takes. A null one is an output left to ONNX Runtime.
class OrtValues {
 public:
  explicit OrtValues(size_t count) : values_(count) {}
  OrtValues(const OrtValues&) = delete;
  OrtValues& operator=(const OrtValues&) = delete;
  ~OrtValues();

  // Makes value `i` a dense tensor over the view's memory, with no copy. Strides are ignored.
  // A value that is such a tensor already is kept, which is several times faster.
  void set(size_t i, const TensorView& view);
  // Describes value `i`, which must be a tensor. The view lasts as long as the value.
  TensorView view(size_t i) const;
  // Moves value `i` out, as the owner of its memory.
  std::shared_ptr<void> take(size_t i);

  OrtValue** data() { return values_.data(); }
  const OrtValue* const* data() const { return values_.data(); }
  size_t size() const { return values_.size(); }

 private:
  std::vector<OrtValue*> values_;
};

}  // namespace ortbridge::runtime
