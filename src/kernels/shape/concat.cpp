// Concat(parts...) {axis}: joins tensors of any strides.
#include "kernels/core/operator.h"
#include "kernels/core/rectangle.h"
#include "kernels/core/strided_copy.h"

namespace ortbridge::kernels {
namespace {

// As where the two parts of complex numbers are joined. False if the inputs are not of that kind.
bool join_as_pairs(Context& context, const Tensor& target) {
  const size_t width = size_of(target.dtype);
  if (context.input_count() != 2 || target.shape[-1] != 2 || width < 4) return false;
  const Tensor &even = context.input(0), &odd = context.input(1);
  if (even.shape[-1] != 1 || !even.is_dense() || !odd.is_dense()) return false;
  context.parallel_ranges(even.numel(), 2, [&](int64_t begin, int64_t end, int) {
    const size_t at = begin * width;
    alternate(end - begin, width, even.as<char>() + at, odd.as<char>() + at,
              target.as<char>() + 2 * at);
  });
  return true;
}

class Concat : public Kernel {
 public:
  explicit Concat(const AttributeReader& attributes)
      : axis_(attributes.integer("axis").value_or(0)) {}

  void run(Context& context) const override {
    const Tensor& first = context.input(0);
    require(axis_ >= -first.rank() && axis_ < first.rank(), "axis ", axis_,
            " is out of range for shape ", first.shape);
    const int axis = static_cast<int>(axis_);
    Dims shape = first.shape;
    for (int i = 1; i < context.input_count(); ++i) {
      Dims other = context.input(i, first.dtype, first.rank()).shape;
      require(!__builtin_add_overflow(shape[axis], other[axis], &shape[axis]),
              "the joined axis is too long");
      other[axis] = shape[axis];
      require(other == shape, "shapes ", first.shape, " and ", context.input(i).shape,
              " may differ only along axis ", axis_);
    }
    Tensor target = context.output(0, first.dtype, shape);
    if (target.numel() == 0 || join_as_pairs(context, target)) return;
    for (int i = 0; i < context.input_count(); ++i) {
      const Tensor& part = context.input(i);
      target.shape[axis] = part.shape[axis];
      copy(context, part, target);
      target.data =
          target.as<char>() + part.shape[axis] * target.strides[axis] * size_of(target.dtype);
    }
  }

 private:
  int64_t axis_;
};

const Register<Concat> kConcat("Concat");

}  // namespace
}  // namespace ortbridge::kernels
