#include "kernels/core/strided_copy.h"

#include "kernels/core/loop_nest.h"

namespace ortbridge::kernels {

void copy(Context& context, const Tensor& from, const Tensor& to) {
  // The walk follows the target's order in memory.
  Tensor source = from.broadcast_to(to.shape);
  Tensor target = to;
  for (int i = 1; i < to.rank(); ++i) {
    for (int d = i; d > 0 && target.strides[d - 1] < target.strides[d]; --d) {
      for (Dims* dims : {&source.shape, &source.strides, &target.shape, &target.strides}) {
        std::swap((*dims)[d - 1], (*dims)[d]);
      }
    }
  }
  LoopNest loops(target.shape);
  loops.add(source);
  loops.add(target);
  const size_t width = size_of(to.dtype);
  loops.run(context, 1, [width](int64_t rows, int64_t columns, std::span<const Rectangle> windows) {
    copy_rectangle(rows, columns, width, windows[0], windows[1]);
  });
}

}  // namespace ortbridge::kernels
