// PyTorch's tensors, allocator and dispatcher, through its stable C interface. None of it needs the
// GIL, or a link to libtorch.
#pragma once

#include <bit>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include "kernels/core/tensor.h"
#include "ort_ops/core/library.h"

namespace ortbridge::cuda::torch {

// `path` names a library that links to libtorch_cpu. Later calls change nothing.
void load(const std::string& path);

struct ORTBRIDGE_EXPORT Release {
  void operator()(void* handle) const;
};
// An AtenTensorHandle.
using Handle = std::unique_ptr<void, Release>;

// A CUDA device's index, or this.
inline constexpr int kHost = -1;

class OutOfMemory : public std::runtime_error {
  using runtime_error::runtime_error;
};

using Extents = std::span<const int64_t>;

// From PyTorch's allocator, for the current stream.
ORTBRIDGE_EXPORT Handle empty(Extents sizes, Extents strides, DType dtype, int device);
// Another tensor on the same storage, from the same element on. To autograd it is no view.
ORTBRIDGE_EXPORT Handle alias(void* tensor, Extents sizes, Extents strides);
// A tensor that does not own its memory.
Handle borrow(const kernels::Tensor& tensor, int device);
ORTBRIDGE_EXPORT Handle share(void* tensor);
Handle undefined();
kernels::Tensor describe(void* tensor);
// Whether it lies on `device`, at the start of its storage.
bool starts_storage(void* tensor, int device);
void copy(void* to, void* from);

// A StableIValue. One that is given to `call` or to one of these belongs to that.
using Boxed = uint64_t;
Boxed box(Handle tensor);
Boxed box(DType dtype);
Boxed box(std::string_view text);
Boxed box(std::span<const Boxed> items);
Boxed some(Boxed value);
inline Handle unbox(Boxed tensor) { return Handle(std::bit_cast<void*>(tensor)); }

// Takes the arguments from `stack`, and leaves the results there.
void call(const std::string& name, const std::string& overload, Boxed* stack);

}  // namespace ortbridge::cuda::torch
