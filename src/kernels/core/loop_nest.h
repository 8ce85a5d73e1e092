// Walks tensors of one shape together, a rectangle at a time.
#pragma once

#include <span>

#include "kernels/core/operator.h"
#include "kernels/core/rectangle.h"

namespace ortbridge::kernels {

class LoopNest {
 public:
  static constexpr int kMostOperands = 96;
  // Gets the rectangle's rows and columns, and a window of each operand.
  using Body = std::function<void(int64_t, int64_t, std::span<const Rectangle>)>;

  // The last axis is walked fastest.
  explicit LoopNest(const Dims& shape);

  // An operand whose shape broadcasts to the loop's. Its data is not touched here.
  void add(const Tensor& operand);
  // Covers the shape once, on several threads if it is large. `cost` is the work for one element,
  // where a copy costs 1.
  void run(Context& context, int64_t cost, const Body& body);

 private:
  struct Axis {
    int64_t size;
    int64_t strides[kMostOperands];
  };

  bool continues(const Axis& outer, const Axis& inner) const;
  int merge_axes(Axis** order);
  int choose_rows(Axis* const* order, int rank) const;

  int rank_;
  int count_ = 0;
  // Only what is in use is initialized: a tiny tensor must not pay for the rest.
  Axis axes_[kMaxRank + 2];
  void* data_[kMostOperands];
  const Dims& shape_;
};

}  // namespace ortbridge::kernels
