// Reinterpret(x) {to}: the same bytes as elements of another dtype. If those are of another size,
// the last axis grows or shrinks.
#include "kernels/core/operator.h"
#include "kernels/core/strided_copy.h"

namespace ortbridge::kernels {
namespace {

class Reinterpret : public Kernel {
 public:
  explicit Reinterpret(const AttributeReader& attributes) {
    const int64_t number = attributes.integer("to").value_or(0);
    if (number > 0 && number <= static_cast<int64_t>(DType::bfloat16)) {
      to_ = static_cast<DType>(number);
    }
    // Other kernels rely on a bool being 0 or 1.
    require(size_of(to_) != 0 && to_ != DType::boolean, "`to` must name a dtype of numbers, not ",
            number);
  }

  void run(Context& context) const override {
    const Tensor& x = context.input(0);
    const auto from = static_cast<int64_t>(size_of(x.dtype));
    const auto to = static_cast<int64_t>(size_of(to_));
    Dims shape = x.shape;
    if (from != to) {
      require(x.rank() > 0, "a tensor with no axes keeps the size of its element");
      const int64_t bytes = Dims{shape[-1], from}.product();
      require(bytes % to == 0, "the last axis of ", x.shape, " is no whole number of ", to_);
      shape[-1] = bytes / to;
    }
    const Tensor y = context.output(0, to_, shape);
    if (y.numel() != 0) copy(context, x, {y.data, x.dtype, x.shape, dense_strides(x.shape)});
  }

 private:
  DType to_ = DType::unsupported;
};

const Register<Reinterpret> kReinterpret("Reinterpret");

}  // namespace
}  // namespace ortbridge::kernels
