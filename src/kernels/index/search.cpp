// SearchSorted(sequences [..., n], values [..., m]) -> int64 [..., m]: how many elements of each
// sorted sequence are below each value or, with `right`, not above it.
#include "kernels/core/operator.h"

namespace ortbridge::kernels {
namespace {

class SearchSorted : public Kernel {
 public:
  explicit SearchSorted(const AttributeReader& attributes)
      : right_(attributes.integer("right").value_or(0) != 0) {}

  void run(Context& context) const override {
    const Tensor sequences = context.dense(context.input(0));
    const Tensor values = context.dense(context.input(1, sequences.dtype, sequences.rank()));
    require(values.rank() > 0 &&
                std::equal(values.shape.begin(), values.shape.end() - 1, sequences.shape.begin()),
            "the operands may differ only in their last dimension, but are ", sequences.shape,
            " and ", values.shape);
    const Tensor out = context.output(0, DType::int64, values.shape);
    switch (values.dtype) {
      case DType::float32:
        return search<float>(context, sequences, values, out);
      case DType::float64:
        return search<double>(context, sequences, values, out);
      case DType::int64:
        return search<int64_t>(context, sequences, values, out);
      default:
        fail("the operands must be float32, float64 or int64, not ", values.dtype);
    }
  }

 private:
  template <class T>
  void search(Context& context, const Tensor& sequences, const Tensor& values,
              const Tensor& out) const {
    const int64_t n = sequences.shape[-1], m = values.shape[-1];
    context.parallel_ranges(values.numel(), 32, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        const T* sequence = sequences.as<T>() + i / m * n;
        const T value = values.as<T>()[i];
        int64_t low = 0, high = n;
        while (low < high) {
          const int64_t middle = (low + high) / 2;
          // Written so that NaN goes last.
          const bool before = right_ ? sequence[middle] > value : sequence[middle] >= value;
          high = before ? middle : high;
          low = before ? low : middle + 1;
        }
        out.as<int64_t>()[i] = low;
      }
    });
  }

  bool right_;
};

const Register<SearchSorted> kSearchSorted("SearchSorted");

}  // namespace
}  // namespace ortbridge::kernels
