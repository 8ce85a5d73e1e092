// What DLPack cannot do with a tensor, done through PyTorch's Python functions. Needs the GIL.
#pragma once

#include <functional>

#include "bindings/handoff/torch_tensor.h"

namespace ortbridge::runtime {

using Extents = std::span<const int64_t>;

// `function` takes sizes, strides and a dtype, and makes empty_strided's tensors on the host.
void set_host_allocator(PyObject* function);
// Unlike wrap_tensor's, its storage can be resized.
PyRef empty_strided(Extents sizes, Extents strides, ElementType type, DLDevice device);
PyRef as_strided(PyObject* tensor, Extents sizes, Extents strides, int64_t offset);
int64_t storage_offset(PyObject* tensor);
int64_t item(PyObject* tensor);
// It rises with each write but one through `.data`. -1 for an inference tensor, which has none.
int64_t version_of(PyObject* tensor);
// A tensor whose memory holds the values, at these strides.
PyRef copy_with_strides(PyObject* tensor, Extents sizes, Extents strides);

// A Python function that ignores its one argument.
PyRef callback(std::function<void()> body);

}  // namespace ortbridge::runtime
