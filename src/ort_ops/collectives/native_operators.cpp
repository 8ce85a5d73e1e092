// The collectives in the `ortbridge` domain, where an operand may be any view.
#include "ort_ops/collectives/collective.h"

namespace ortbridge::collectives {
namespace {

using namespace kernels;

template <Kind kind>
class Native : public Kernel {
 public:
  explicit Native(const AttributeReader& attributes) : collective_(kind, attributes) {}

  void run(Context& context) const override {
    const Tensor input = context.dense(context.input(0));
    std::span<const int64_t> splits;
    if (context.has_input(1)) {
      const Tensor sizes = context.dense(context.input(1, DType::int64, 1));
      splits = {sizes.as<int64_t>(), static_cast<size_t>(sizes.numel())};
    }
    collective_.run({input.data, static_cast<ONNXTensorElementDataType>(input.dtype), input.shape},
                    splits,
                    [&](const Dims& shape) { return context.output(0, input.dtype, shape).data; });
  }

 private:
  Collective collective_;
};

const Register<Native<Kind::all_reduce>> kAllReduce("AllReduce");
const Register<Native<Kind::all_gather>> kAllGather("AllGather");
const Register<Native<Kind::reduce_scatter>> kReduceScatter("ReduceScatter");
const Register<Native<Kind::all_to_all>> kAllToAll("AllToAll");
const Register<Native<Kind::broadcast>> kBroadcast("Broadcast");

}  // namespace
}  // namespace ortbridge::collectives
