// CopyInto(target, values): writes the values, broadcast, into a window of a buffer.
#include "kernels/core/operator.h"
#include "kernels/core/strided_copy.h"

namespace ortbridge::kernels {
namespace {

class CopyInto : public Kernel {
 public:
  explicit CopyInto(const AttributeReader& /*attributes*/) {}

  void run(Context& context) const override {
    const Tensor& target = context.input(0);
    Tensor values = context.input(1, target.dtype).broadcast_to(target.shape);
    context.output(0, target.dtype, target.shape);
    if (target.numel() == 0 || (values.data == target.data && values.strides == target.strides)) {
      return;
    }
    // The values may be another view of the same input, as in x[1:] = x[:-1].
    if (values.may_overlap(target)) {
      const auto width = static_cast<int64_t>(size_of(target.dtype));
      const Tensor saved{context.scratch_bytes(Dims{target.numel(), width}.product()), target.dtype,
                         target.shape, dense_strides(target.shape)};
      copy(context, values, saved);
      values = saved;
    }
    copy(context, values, target);
  }
};

const Register<CopyInto> kCopyInto("CopyInto");

}  // namespace
}  // namespace ortbridge::kernels
