// Flip(x) {axes}: reverses the order of the elements along each of the axes.
#include "kernels/core/operator.h"
#include "kernels/core/strided_copy.h"

namespace ortbridge::kernels {
namespace {

class Flip : public Kernel {
 public:
  explicit Flip(const AttributeReader& attributes)
      : axes_(attributes.integers("axes").value_or(std::vector<int64_t>())) {}

  void run(Context& context) const override {
    Tensor source = context.input(0);
    for (const int64_t axis : axes_) {
      require(axis >= 0 && axis < source.rank(), "axis ", axis, " is out of range for shape ",
              source.shape);
    }
    const Tensor target = context.output(0, source.dtype, source.shape);
    if (target.numel() == 0) return;
    const auto width = static_cast<int64_t>(size_of(source.dtype));
    for (const int64_t axis : axes_) {
      const int d = static_cast<int>(axis);
      if (source.shape[d] == 1) continue;
      source.data = source.as<char>() + (source.shape[d] - 1) * source.strides[d] * width;
      source.strides[d] = -source.strides[d];
    }
    copy(context, source, target);
  }

 private:
  std::vector<int64_t> axes_;
};

const Register<Flip> kFlip("Flip");

}  // namespace
}  // namespace ortbridge::kernels
