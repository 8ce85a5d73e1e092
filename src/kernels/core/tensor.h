// A strided view of memory that someone else owns.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <span>
#include <string>

#include "schema/dtype.h"

namespace ortbridge::kernels {

// Sizes or strides, held in place so that a kernel call allocates nothing.
class Dims {
 public:
  Dims() { std::fill_n(values_.begin(), kUsualRank, 0); }
  Dims(const Dims& other) { *this = other; }
  // Clearing and copying all the places would be most of the time of a small kernel.
  Dims& operator=(const Dims& other) {
    if (this == &other) return *this;
    size_ = other.size_;
    std::memcpy(values_.data(), other.values_.data(), kUsualRank * sizeof(int64_t));
    for (int i = kUsualRank; i < size_; ++i) values_[i] = other.values_[i];
    return *this;
  }
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values) : Dims() {
    for (int64_t value : values) push_back(value);
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  // A negative index counts from the end.
  int64_t& operator[](int i) { return values_[i < 0 ? i + size_ : i]; }
  int64_t operator[](int i) const { return values_[i < 0 ? i + size_ : i]; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + size_; }
  void push_back(int64_t value) {
    if (size_ == kMaxRank) throw_too_many();
    values_[size_++] = value;
  }
  void pop_back() { --size_; }
  // Throws if the product overflows.
  int64_t product() const;
  bool operator==(const Dims& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

 private:
  static constexpr int kUsualRank = 4;
  [[noreturn]] static void throw_too_many();
  int size_ = 0;
  std::array<int64_t, kMaxRank> values_;
};

std::string to_string(const Dims& dims);
Dims dense_strides(const Dims& shape);

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::unsupported;
  Dims shape;
  Dims strides;  // In elements and never negative. 0 repeats an element.

  int rank() const { return shape.size(); }
  int64_t numel() const { return shape.product(); }
  bool is_dense() const;
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
  // Whether the stretches of memory that the two lie in meet.
  bool may_overlap(const Tensor& other) const;
  // The same elements repeated to `target` by NumPy's rule. Throws if that cannot be done.
  Tensor broadcast_to(const Dims& target) const;
};

}  // namespace ortbridge::kernels
