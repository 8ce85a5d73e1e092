// GatherSlices (x, indices...) -> y and GatherElements (x, index) -> y, for any dtype.
#include <atomic>
#include <cstring>

#include "kernels/core/walk.h"
#include "kernels/index/addressing.h"

namespace ortbridge::kernels {
namespace {

template <class T>
void gather_run(const T* from, const int64_t* offsets, int64_t unit, Walk::Offsets steps,
                int64_t length, T* to) {
  if (steps[0] == 1 && steps[1] == 0) {
    std::memcpy(to, from + *offsets * unit, length * sizeof(T));
  } else if (steps[0] == 0 && steps[1] == 1 && unit == 1) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < length; ++i) to[i] = from[offsets[i]];
  } else {
    for (int64_t i = 0; i < length; ++i) to[i] = from[i * steps[0] + offsets[i * steps[1]] * unit];
  }
}

// False if a run is not safe.
bool gather(Context& context, const Tensor& x, const Selection& selection, const Tensor& y) {
  const Walk walk(selection.shape, {selection.strides, selection.offset_strides});
  std::atomic<bool> is_safe = true;
  context.parallel_ranges(walk.count(), 1, [&](int64_t begin, int64_t end, int) {
    with_bits_of(x.dtype, [&]<class T>(T) {
      walk.runs(begin, end, [&](Walk::Offsets at, int64_t position, int64_t length) {
        if (!is_safe || !selection.is_safe(selection.offsets + at[1], length))
          return is_safe.store(false);
        gather_run(x.as<T>() + at[0], selection.offsets + at[1], selection.unit, walk.steps(),
                   length, y.as<T>() + position);
      });
    });
  });
  return is_safe;
}

template <Indexing kIndexing>
class Gather : public Kernel {
 public:
  explicit Gather(const AttributeReader& attributes) : addressing_(kIndexing, attributes) {}

  void run(Context& context) const override {
    const Tensor& x = context.input(0);
    std::optional<Tensor> y;
    addressing_.with_selection(context, x, 1, {}, [&](const Selection& selection) {
      if (!y) y = context.output(0, x.dtype, selection.shape);
      return gather(context, x, selection, *y);
    });
  }

 private:
  Addressing addressing_;
};

const Register<Gather<Indexing::slices>> kGatherSlices("GatherSlices");
const Register<Gather<Indexing::elements>> kGatherElements("GatherElements");

}  // namespace
}  // namespace ortbridge::kernels
