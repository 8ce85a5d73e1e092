// What the convolution operators share. Operands have PyTorch's shapes; images come out
// channels-last. The two factors are both float32 or both bfloat16. All else is float32.
#pragma once

#include "kernels/image/convolution/problem.h"
#include "schema/depthwise.h"

namespace ortbridge::kernels {

class ConvolutionKernel : public Kernel {
 public:
  explicit ConvolutionKernel(const AttributeReader& attributes)
      : window_(attributes),
        groups_(attributes.integer("group").value_or(1)),
        transposed_(attributes.integer("transposed").value_or(0) != 0) {
    require(groups_ >= 1, "group must be positive, not ", groups_);
  }

 protected:
  // Sets the sizes of the filter from those of one group.
  void size_filter(Convolution& c, int64_t columns, int64_t depth) const {
    c.depthwise = is_depthwise(groups_, columns, depth) ? columns : 0;
    c.filter.groups = c.depthwise ? 1 : groups_;
    c.filter.columns = c.depthwise ? Dims{groups_, columns}.product() : columns;
    c.filter.depth = depth;
    c.filter.taps = Dims(c.kernel).product();
    require(c.filter.taps > 0, "the kernel must not be empty");
  }

  Sliding window_;
  int64_t groups_;
  bool transposed_;
};

}  // namespace ortbridge::kernels
