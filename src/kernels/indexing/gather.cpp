// GatherSlices (x, indices...) -> y and GatherElements (x, index) -> y, for any dtype.
#include <cstring>

#include "kernels/indexing/addressing.h"
#include "kernels/walk.h"

namespace ortbridge::kernels {
namespace {

void gather(Context& context, const Tensor& x, const Selection& selection) {
  const Tensor y = context.output(0, x.dtype, selection.shape);
  const Walk walk(selection.shape, {selection.strides, selection.offset_strides});
  const int64_t step = walk.steps()[0], offset_step = walk.steps()[1];
  context.parallel_ranges(walk.count(), 1, [&](int64_t begin, int64_t end, int) {
    with_bits_of(x.dtype, [&]<class T>(T) {
      walk.runs(begin, end, [&](Walk::Offsets at, int64_t position, int64_t length) {
        const T* from = x.as<T>() + at[0];
        const int64_t* offsets = selection.offsets + at[1];
        T* to = y.as<T>() + position;
        if (offset_step == 0 && step == 1) {
          std::memcpy(to, from + *offsets, length * sizeof(T));
        } else {
          for (int64_t i = 0; i < length; ++i) to[i] = from[i * step + offsets[i * offset_step]];
        }
      });
    });
  });
}

template <Indexing kIndexing>
class Gather : public Kernel {
 public:
  explicit Gather(const Attributes& attributes) : addressing_(kIndexing, attributes) {}

  void run(Context& context) const override {
    gather(context, context.input(0), addressing_.select(context, context.input(0), 1));
  }

 private:
  Addressing addressing_;
};

const Register<Gather<Indexing::slices>> kGatherSlices("GatherSlices");
const Register<Gather<Indexing::elements>> kGatherElements("GatherElements");

}  // namespace
}  // namespace ortbridge::kernels
