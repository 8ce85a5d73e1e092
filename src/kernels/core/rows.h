// The operands of kernels that work along the last axis.
#pragma once

#include "kernels/core/operator.h"
#include "kernels/core/walk.h"

namespace ortbridge::kernels {

// Input `i`, which must have an axis to work along.
const Tensor& input_with_rows(Context& context, int i);

// Where each of a tensor's rows starts.
inline Walk row_starts(const Tensor& tensor) {
  return {all_but_last(tensor.shape), {tensor.strides}};
}

// An input as contiguous rows. It is copied only if its last axis is not contiguous.
class Rows {
 public:
  // Input `i` broadcast to `shape`. An absent input is allowed only if it is `optional`.
  Rows(Context& context, int i, const Dims& shape, bool optional = false,
       DType dtype = DType::float32);

  explicit operator bool() const { return present_; }
  template <class T>
  const T* as(int64_t row) const {
    return static_cast<const T*>(data_) + starts_.at(row)[0];
  }
  const float* operator[](int64_t row) const { return as<float>(row); }
  int64_t count() const { return starts_.count(); }

 private:
  bool present_;
  const void* data_ = nullptr;
  Walk starts_{{}, {}};
};

// The dense elements of float32 input `i`, which must number `count`. Null if it is absent.
const float* optional_floats(Context& context, int i, int64_t count);

}  // namespace ortbridge::kernels
