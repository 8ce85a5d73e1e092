// Visits the positions of a shape in row-major order, for up to three strided operands at once.
#pragma once

#include "kernels/core/tensor.h"

namespace ortbridge::kernels {

class Walk {
 public:
  using Offsets = std::array<int64_t, 3>;

  // Dimensions that every operand steps through evenly are merged, so that runs are long.
  Walk(const Dims& shape, std::initializer_list<Dims> strides);

  int64_t count() const { return count_; }
  // A run is a stretch of the innermost dimension.
  int64_t run_length() const { return shape_[-1]; }
  const Offsets& steps() const { return strides_[shape_.size() - 1]; }

  Offsets at(int64_t position) const {
    Offsets offsets{};
    for (int d = shape_.size() - 1; d >= 0; --d) {
      int64_t coordinate = position;
      if (d > 0) {
        position /= shape_[d];
        coordinate -= position * shape_[d];
      }
      for (size_t k = 0; k < offsets.size(); ++k) offsets[k] += coordinate * strides_[d][k];
    }
    return offsets;
  }

  // Calls visit(offsets, position, length) for the runs that make up [begin, end).
  template <class Visit>
  void runs(int64_t begin, int64_t end, const Visit& visit) const {
    if (begin >= end) return;
    for (int64_t left = run_length() - begin % run_length(); begin < end; left = run_length()) {
      const int64_t length = std::min(left, end - begin);
      visit(at(begin), begin, length);
      begin += length;
    }
  }

 private:
  Dims shape_;
  std::array<Offsets, kMaxRank> strides_{};
  int64_t count_;
};

// dims[begin, end).
inline Dims part_of(const Dims& dims, int begin, int end) {
  return Dims(std::span(dims.begin() + begin, dims.begin() + end));
}

inline Dims all_but_last(const Dims& dims) { return part_of(dims, 0, dims.size() - 1); }

inline Dims with_last(Dims dims, int64_t last) {
  dims[-1] = last;
  return dims;
}

}  // namespace ortbridge::kernels
